"""Cursor needs an account and is on no registry, so both of its surfaces are fakes: see fake_cursor.py."""

from tests.rig.vendors import Vendor, fake_cursor, fake_host


class CursorEditor(Vendor):
    """With `cursor desktop` turned on, unless the switch `no_desktop` is set before the first chat opens."""

    provider = "cursor"
    resumes = False
    _editor = None

    def __init__(self, home, model):
        super().__init__(home, model)
        fake_host.install(home, model, fake_cursor, "cursor")

    def open(self, title):
        if not self._editor or not self._editor.runs:
            self._editor = fake_host.Program(self.home, "cursor")
        return fake_host.FakeSession(self._editor, title, owns_program=False)


class CursorCli(Vendor):
    provider = "cursor_cli"
    wakes = False

    def __init__(self, home, model):
        super().__init__(home, model)
        fake_host.install(home, model, fake_cursor, "cursor-agent")

    def open(self, title):
        return fake_host.FakeSession(fake_host.Program(self.home, "cursor-agent"), title, owns_program=True)


VENDORS = [CursorEditor, CursorCli]
