"""A program in a real terminal, on a tmux server that belongs to one throwaway home."""

import itertools
import subprocess

from tests.rig import programs
from tests.rig.home import until

_numbers = itertools.count()


class Terminal:
    def __init__(self, home, command, *, cwd=None, env=None, columns=200, rows=50):
        self._env = home.env | (env or {})
        self._socket = str(home.path / "run" / f"tmux-{next(_numbers)}")
        size = ["-x", str(columns), "-y", str(rows)]
        self._tmux("-f", "/dev/null", "new-session", "-d", *size, "-c", str(cwd or home.project), "env", *command)
        self.pid = int(self._tmux("display", "-p", "#{pane_pid}"))

    def _tmux(self, *words):
        command = [programs.locate("tmux"), "-u", "-S", self._socket, *map(str, words)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True).stdout

    def screen(self, *flags):
        """The screen and its scrollback, with wrapped lines joined."""
        return self._tmux("capture-pane", "-p", "-J", "-S", "-500", *flags)

    def shows(self, text, timeout=60):
        until(lambda: text in self.screen(), timeout, lambda: f"{text!r} is not on the screen:\n{self.screen()}")

    def type(self, text):
        self._tmux("send-keys", "-l", "--", text)

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def close(self):
        self._tmux("kill-server")
