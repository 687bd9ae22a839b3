"""One line of live progress on standard error, when that is a terminal."""

import os
import sys
from typing import Self

from axiowl.cli.shell import Shell
from axiowl.text import one_line


class Progress:
    def __init__(self, shell: Shell) -> None:
        self.is_live = sys.stderr.isatty()
        self._shell, self._shown = shell, False

    def show(self, text: str) -> None:
        if self.is_live:
            from rich.cells import set_cell_size

            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self._shell.write("\r" + set_cell_size(one_line(text, columns), columns - 1), error=True)
            self._shown = True

    def clear(self) -> None:
        if self._shown:
            self.show("")
            self._shell.write("\r", error=True)
            self._shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
