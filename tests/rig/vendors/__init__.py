"""One rig per provider, each running the vendor's real program where it installs, else a fake of its protocol."""

import importlib
import pkgutil


class Session:
    """An open session, started as its user would start it. It has had one turn, and is idle."""

    id: str
    title: str

    def shows(self, text):
        """Wait until this text is where the user would see it."""
        raise NotImplementedError

    def prompt(self, text):
        """Type a turn as the user."""
        raise NotImplementedError

    def close(self):
        """Quit as a user would, and return once it has gone."""
        raise NotImplementedError

    def kill(self):
        """`kill -9` whatever hosts the session."""
        raise NotImplementedError


class Vendor:
    """Prepares `home` so that the vendor's program runs offline against `model`. It does not run `axiowl setup`.

    Several vendors may share one home and one model, and are all made before the first `axiowl` command.
    """

    provider: str
    needs: tuple[str, ...] = ()
    """Programs, as tests/rig/programs.py names them."""
    wakes = True
    """False where mail for an open, idle session waits for its next turn."""
    resumes = True
    """False where mail for a closed session waits until its user opens it."""
    largest_body = 200_000

    def __init__(self, home, model):
        self.home, self.model = home, model

    def open(self, title) -> Session:
        """Start a session with this title in `home.project`."""
        raise NotImplementedError

    def close(self):
        """End what the home cannot find by its HOME variable."""


def every():
    """The classes that each module here lists in its `VENDORS`."""
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return [vendor for module in modules for vendor in getattr(module, "VENDORS", [])]
