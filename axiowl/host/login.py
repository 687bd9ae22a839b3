"""Starting the broker at login: a systemd user unit, a launchd agent or a Windows task, one for each state root.

None of them fights the on-demand start or `broker stop`: each gives way to a broker that already runs, and starts
another only after a crash. Each holds a command and no environment, so no key is ever written into it.
"""

import contextlib
import hashlib
import os
import plistlib
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import list2cmdline
from xml.sax.saxutils import escape

import psutil

from axiowl.errors import AxiOwlError
from axiowl.host import children, files
from axiowl.host.paths import StateRoot

_SECONDS = 60
_STAY = ("broker", "run", "--unless-running")


class LoginItem:
    """A file, and the commands that make a service manager take it up and let it go."""

    path: Path
    encoding = "utf-8"
    advice = "Commands still start the broker when they need it."
    register: list[list[str]]
    unregister: list[str]

    def __init__(self, root: StateRoot, axiowl: Sequence[str]) -> None:
        """`axiowl` is the command that reaches this root."""
        self._root, self._axiowl = root, axiowl
        self.name = f"axiowl-{hashlib.sha256(os.fsencode(os.path.normcase(root.path))).hexdigest()[:8]}"

    def text(self) -> str:
        """The file's. Raises `bad_request` for a path that it cannot hold."""
        self._refuse(r"[\x00-\x1f\x7f\ud800-\udfff]", "a control character or bytes that are not UTF-8")
        return self._render()

    async def install(self) -> None:
        data, was_there = self.text().encode(self.encoding), self.path.exists()
        try:
            self._root.create()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(self.path, data)
        except OSError as error:
            raise files.cannot_write(str(self.path), error) from None
        try:
            await self._register(was_there)
        except AxiOwlError:
            if not was_there:
                await self.uninstall()
            raise

    async def uninstall(self) -> None:
        """Without its file it cannot start again, so a manager that is away or has forgotten it is no obstacle."""
        with contextlib.suppress(AxiOwlError):
            await self._run(self.unregister)
        self.path.unlink(missing_ok=True)

    def _render(self) -> str:
        raise NotImplementedError

    async def _register(self, was_there: bool) -> None:
        for command in self.register:
            await self._run(command)

    def _refuse(self, pattern: str, what: str) -> None:
        if any(re.search(pattern, word) for word in self._axiowl):
            message = f"The path of Python or of the state root holds {what}, which a login item cannot."
            raise AxiOwlError("bad_request", message, "Move it to a plainer path.")

    async def _run(self, command: list[str]) -> None:
        if not (program := shutil.which(command[0])):
            raise AxiOwlError("unsupported", f"This machine has no `{command[0]}`.", self.advice)
        try:
            done = await children.run([program, *command[1:]], env=os.environ, timeout=_SECONDS)
            complaint = done.status and (" ".join(done.stderr.split())[:300] or f"exit status {done.status}")
        except OSError as error:
            complaint = error.strerror or "it took too long"
        if complaint:
            raise AxiOwlError("unsupported", f"`{shlex.join(command)}` failed: {complaint.rstrip('.')}.", self.advice)


class SystemdUnit(LoginItem):
    advice = f"It needs a systemd user session; `loginctl enable-linger` keeps one open. {LoginItem.advice}"

    def __init__(self, root: StateRoot, axiowl: Sequence[str]) -> None:
        super().__init__(root, axiowl)
        self.name += ".service"
        self.path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user", self.name)
        self.register = [
            ["systemctl", "--user", "daemon-reload"],
            ["systemctl", "--user", "enable", "--now", self.name],
        ]
        self.unregister = ["systemctl", "--user", "disable", "--now", self.name]

    def _render(self) -> str:
        # systemd refuses a program whose path holds a quote or a backslash, so sh starts it. `:` keeps `$` plain.
        words = (re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") for word in (*self._axiowl, *_STAY))
        return _UNIT.format(command=" ".join(f'"{word}"' for word in words))


class LaunchdAgent(LoginItem):
    def __init__(self, root: StateRoot, axiowl: Sequence[str], uid: int) -> None:
        super().__init__(root, axiowl)
        self.name = f"local.{self.name}"
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self.name}.plist"
        self.register = [["launchctl", "bootstrap", f"gui/{uid}", str(self.path)]]
        self.unregister = ["launchctl", "bootout", f"gui/{uid}/{self.name}"]

    def _render(self) -> str:
        agent = {
            "Label": self.name,
            "ProgramArguments": [*self._axiowl, *_STAY],
            "RunAtLoad": True,
            "KeepAlive": {"Crashed": True},
            "ProcessType": "Interactive",  # or its processor and disk use are throttled
        }
        return plistlib.dumps(agent).decode()

    async def _register(self, was_there: bool) -> None:
        if was_there:  # `bootstrap` refuses an agent that is loaded
            with contextlib.suppress(AxiOwlError):
                await self._run(self.unregister)
        await super()._register(was_there)


class WindowsTask(LoginItem):
    """The task only starts a detached broker: one that stayed in it would have a console window, or none to hide."""

    encoding = "utf-16"

    def __init__(self, root: StateRoot, axiowl: Sequence[str]) -> None:
        super().__init__(root, axiowl)
        self.path = Path(root.join("setup", f"{self.name}.xml"))
        self.register = [
            ["schtasks", "/Create", "/TN", self.name, "/XML", str(self.path), "/F"],
            ["schtasks", "/Run", "/TN", self.name],
        ]
        self.unregister = ["schtasks", "/Delete", "/TN", self.name, "/F"]

    async def uninstall(self) -> None:
        """Task Scheduler keeps a copy of the file, so here its refusal counts."""
        try:
            await self._run(["schtasks", "/Query", "/TN", self.name])
        except AxiOwlError:
            pass  # there is no such task
        else:
            await self._run(self.unregister)
        self.path.unlink(missing_ok=True)

    def _render(self) -> str:
        self._refuse(r"%|\$\(", "% or $(")  # Task Scheduler expands both, and has no escape
        python, *arguments = self._axiowl
        return _TASK.format(
            user=escape(psutil.Process().username()),
            program=escape(python.replace("python.exe", "pythonw.exe")),
            arguments=escape(list2cmdline([*arguments, "broker", "start"])),
        )


def login_item(root: StateRoot, axiowl: Sequence[str]) -> LoginItem:
    if sys.platform == "win32":
        return WindowsTask(root, axiowl)
    return LaunchdAgent(root, axiowl, os.getuid()) if sys.platform == "darwin" else SystemdUnit(root, axiowl)


_UNIT = """\
# Written by `axiowl broker install`. `axiowl broker uninstall` deletes it.
[Unit]
Description=AxiOwl broker

[Service]
ExecStart=:/bin/sh -c 'exec "$0" "$@"' {command}
Restart=on-abnormal
RestartSec=1
# A headless turn is left to finish when the broker stops.
KillMode=process

[Install]
WantedBy=default.target
"""

# A logon trigger that names no user needs an administrator. The default priority, 7, is below normal.
_TASK = """\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>Starts the AxiOwl broker.</Description></RegistrationInfo>
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Principals>
    <Principal id="Author">
      <UserId>{user}</UserId><LogonType>InteractiveToken</LogonType><RunLevel>LeastPrivilege</RunLevel>
    </Principal>
  </Principals>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>5</Priority>
  </Settings>
  <Actions Context="Author"><Exec><Command>"{program}"</Command><Arguments>{arguments}</Arguments></Exec></Actions>
</Task>
"""
