"""A Python script on a home's PATH as a program. On Windows it lies behind a `.cmd` shim, as npm's programs do."""

import json
import os
import shlex
import sys

_START = """\
import json, os, sys
def record(**facts):
    with open(__file__ + ".jsonl", "a") as file:
        file.write(json.dumps({"arguments": sys.argv[1:], **facts}) + "\\n")
"""


class Scripted:
    """The script may call `record(**facts)`, which also notes its arguments."""

    def __init__(self, home, name, script):
        folder = home.path / "R&D (tools)"
        folder.mkdir(exist_ok=True)
        self._script = folder / f"{name}.py"
        self._script.write_text(_START + script, "utf-8")
        python = sys._base_executable
        if os.name == "nt":
            self.path = folder / f"{name}.cmd"
            self.path.write_text(f'@ECHO off\n"{python}" "%~dp0{name}.py" %*\n', "oem")
        else:
            self.path = folder / name
            self.path.write_text(f'#!/bin/sh\n{shlex.join([python, str(self._script)])} "$@"\n')
            self.path.chmod(0o755)
        os.environ["PATH"] = home.env["PATH"] = os.pathsep.join([str(folder), home.env["PATH"]])

    def runs(self):
        log = self._script.with_suffix(".py.jsonl")
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []
