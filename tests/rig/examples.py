"""The fenced examples of a documentation page, run as a reader would run them."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
_INTERPRETERS = {"bash": ["bash", "-eo", "pipefail"], "sh": ["sh", "-e"], "python": [sys.executable]}
_HEADING_OR_BLOCK = re.compile(r"^#+ +([^\n]+)$|^(`{3,})(\w*)[^\n]*\n(.*?)^\2$", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    heading: str
    language: str
    code: str

    def start(self, home, **env):
        """In the home's project folder, from a file, which leaves standard input to the example."""
        script = home.path / "tmp" / f"example-{abs(hash(self))}"
        script.write_text(self.code, "utf-8")
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*_INTERPRETERS[self.language], script]
        return subprocess.Popen(command, env=home.env | env, cwd=home.project, encoding="utf-8", **pipes)

    def run(self, home, status=0, **env):
        """Run it to its end, and return what it printed."""
        return finish(self.start(home, **env), status)

    @contextlib.contextmanager
    def running(self, home, **env):
        """For one that never ends by itself."""
        with self.start(home, **env) as process:
            try:
                yield process
                assert process.poll() is None, process.communicate()
            finally:
                process.kill()


def finish(process, status=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, (process.returncode, out, err)
    return out


def examples(page, heading=None):
    """The runnable blocks of a page such as "docs/recipes.md", in order; or only those under one heading."""
    found, under = [], ""
    for title, _, language, code in _HEADING_OR_BLOCK.findall((REPOSITORY / page).read_text("utf-8")):
        under = title or under
        if language in _INTERPRETERS and heading in (None, under):
            found.append(Example(under, language, code))
    assert found, f"{page} has no example under {heading!r}"
    return found
