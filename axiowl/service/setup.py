"""Wiring vendors to AxiOwl, and undoing that. It runs in the user's own process and environment, with no broker.

A fault in one vendor never stops another. A vendor with a file that cannot be read is not wired at all, since half of
its wiring may be worse than none; removal takes out all that it can.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import MAILBOX, Json
from axiowl.providers import ledger
from axiowl.providers.base import Edge
from axiowl.providers.edges import Edges
from axiowl.providers.steps import Step, Wiring
from axiowl.providers.table import PROVIDERS


@dataclass
class Vendor:
    """Providers that one program serves, and so are wired together."""

    package: str
    providers: list[str] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    is_installed: bool = False
    steps: list[Step] = field(default_factory=list)
    pending: list[Step] = field(default_factory=list)
    changed: list[Step] = field(default_factory=list)
    backups: dict[Path, Path | None] = field(default_factory=dict)
    """None for a file that did not exist."""
    errors: list[AxiOwlError] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ", ".join(self.providers)

    @property
    def state(self) -> str:
        if self.errors:
            return "failed"
        if self.pending or self.changed:
            return "planned" if self.pending else "changed"
        return "unchanged" if self.is_installed else "not_installed"

    @contextlib.contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fault = error if isinstance(error, AxiOwlError) else _unexpected(self.name, error)
            if all(fault.message != known.message for known in self.errors):
                self.errors.append(fault)


def vendors(edges: Edges, providers: Sequence[str] = ()) -> list[Vendor]:
    """Those that serve these providers, or all."""
    chosen = [edges.of(provider) for provider in providers] or edges.all()
    found: dict[str, Vendor] = {}
    for edge in dict.fromkeys(chosen):
        names = [name for name in PROVIDERS if name in edge.support]
        if MAILBOX not in names or providers:
            package = PROVIDERS[names[0]].edge.partition(".")[0]
            vendor = found.setdefault(package, Vendor(package))
            vendor.providers += names
            vendor.edges.append(edge)
            with vendor.noting_faults():
                vendor.is_installed |= edge.is_installed()
    return list(found.values())


async def survey(edges: Edges, vendor: Vendor, *, remove: bool = False) -> None:
    """Find the steps that are still to apply, or to undo. Writes nothing."""
    with ledger.kept_in(edges.root), vendor.noting_faults():
        every = _steps(edges, vendor)
        # It may have been wired from a shell where its home was another folder.
        for home in ledger.homes_of(vendor.package) if remove else ():
            with _environment(home):
                every += _steps(Edges(edges.root, edges.config), vendor)
        vendor.steps = list({(step.path, step.summary): step for step in every}.values())
        for step in vendor.steps:
            with vendor.noting_faults():
                if await step.is_present() if remove else not await step.is_done():
                    vendor.pending.append(step)


def _steps(edges: Edges, vendor: Vendor) -> list[Step]:
    own = dict.fromkeys(map(edges.of, vendor.providers))
    return [step for edge in own for step in edge.setup_steps(Wiring(edges.root))]


@contextlib.contextmanager
def _environment(variables: ledger.Variables) -> Iterator[None]:
    def put(values: ledger.Variables) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    put(variables)
    try:
        yield
    finally:
        put(before)


class Setup:
    """One run: `plan`, then `carry_out` once the user agrees."""

    def __init__(self, edges: Edges, providers: Sequence[str], *, remove: bool) -> None:
        self._edges, self._were_named, self.remove = edges, bool(providers), remove
        self._backup_folder: Path | None = None
        self.vendors = vendors(edges, providers)

    async def plan(self) -> None:
        for vendor in self.vendors:
            if self.remove or vendor.is_installed:  # a vendor's settings outlive its program
                await survey(self._edges, vendor, remove=self.remove)
            elif self._were_named:
                programs = " or ".join(f"`{name}`" for name in vendor.edges[0].programs) or "its program"
                hint = f"Install it, or put {programs} on PATH, then run this again."
                vendor.errors.append(AxiOwlError("bad_request", f"{vendor.name} is not installed here.", hint))
            if vendor.errors and not self.remove:
                vendor.pending.clear()

    async def carry_out(self) -> None:
        self._edges.root.create()
        try:
            with FileLock(self._edges.root.join("setup", "lock"), timeout=0), ledger.kept_in(self._edges.root):
                for vendor in self.vendors:
                    with vendor.noting_faults():
                        await (self._unwire if self.remove else self._wire)(vendor)
                    vendor.pending.clear()
        except Timeout:
            raise AxiOwlError("wrong_state", "Another `axiowl setup` is running.", "Wait for it to end.") from None

    def restart_advice(self, vendor: Vendor) -> str:
        if not vendor.changed:
            return ""
        if self.remove:
            return "Sessions that are open keep AxiOwl's tools until they are restarted."
        advice = " ".join(dict.fromkeys(edge.restart_advice for edge in vendor.edges if edge.restart_advice))
        return advice or "Restart the sessions that are open."

    def report(self, vendor: Vendor) -> Json:
        return {
            "providers": vendor.providers,
            "installed": vendor.is_installed,
            "state": vendor.state,
            "changes": [
                {"action": "remove" if self.remove else "add", "summary": step.summary, "path": str(step.path)}
                for step in vendor.pending or vendor.changed
            ],
            "backups": [str(backup) for backup in vendor.backups.values() if backup],
            "restart": self.restart_advice(vendor),
            "problems": [error.as_json() for error in vendor.errors],
        }

    async def _wire(self, vendor: Vendor) -> None:
        if vendor.errors or not vendor.is_installed:
            return
        for provider in vendor.providers:
            self._edges.record_install(provider)
        names = (name for edge in vendor.edges for name in edge.home_variables)
        ledger.note_home(vendor.package, {name: os.environ.get(name) for name in names})
        # One step can satisfy a later one, or call for it, so each is checked in its turn.
        for step in vendor.steps if vendor.pending else ():
            if not await step.is_done():
                self._back_up(vendor, step.path)
                await step.apply()
                if not await step.is_done():
                    problem = f"{step.path} still lacks {step.summary}."
                    raise AxiOwlError("provider_failed", problem, "Close the vendor's program, then run this again.")
                vendor.changed.append(step)

    async def _unwire(self, vendor: Vendor) -> None:
        for step in reversed(vendor.pending):
            with vendor.noting_faults():
                self._back_up(vendor, step.path)
                await step.undo()
                vendor.changed.insert(0, step)
        ledger.remove_empty_folders()  # a step may have held its vendor's lock in one

    def _back_up(self, vendor: Vendor, path: Path) -> None:
        """For a person to compare with or copy from. Settings may hold keys, so only the owner can read it."""
        if path in vendor.backups:
            return
        vendor.backups[path] = None
        if not path.is_file():
            return
        if not self._backup_folder:
            parent = Path(self._edges.root.join("setup", "backups"))
            parent.mkdir(mode=0o700, exist_ok=True)
            self._backup_folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        number = len(list(self._backup_folder.iterdir())) + 1
        backup = self._backup_folder / f"{number}-{path.parent.name.lstrip('.')}-{path.name}"
        files.replace(backup, path.read_bytes())
        vendor.backups[path] = backup


def _unexpected(name: str, error: Exception) -> AxiOwlError:
    """Only the kind of a stray error is shown, since its text may quote a settings file."""
    if isinstance(error, TimeoutError):
        return AxiOwlError("provider_failed", f"{name} did not answer in time.", "Check that its program starts.")
    if isinstance(error, OSError):
        problem = f"{error.filename or name}: {error.strerror}."
        return AxiOwlError("provider_failed", problem, "Put that right, then run this again.")
    problem = f"AxiOwl failed on {name}: {type(error).__name__}."
    return AxiOwlError("internal", problem, "Please report this, with the provider's version.")
