"""Programs that only say their version: enough for `setup` and `doctor` to take a vendor as installed."""

import os


def install(home, name, version="9.9.9", folder="bin"):
    path = home.path / folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{name} {version} (stand-in)'\n")
    path.chmod(0o755)
    home.env["PATH"] = f"{path.parent}{os.pathsep}{home.env['PATH']}"
    return path
