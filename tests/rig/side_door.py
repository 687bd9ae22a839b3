"""A way for a test to call a vendor's plugin API itself, with no AxiOwl in between."""

import json
import socket

SCRIPT = """
import net from "node:net";
const openDoor = (name, run) =>
  net.createServer((link) => {
    let line = "";
    link.setEncoding("utf8").on("data", async (chunk) => {
      if ((line += chunk).endsWith("\\n")) link.end(JSON.stringify((await run(...JSON.parse(line))) ?? null));
    });
  }).on("error", () => {}).listen(`${process.env.XDG_RUNTIME_DIR}/door-${name}`).unref();
"""
"""The start of a plugin. It goes on to call `openDoor(name, run)`."""


def knock(home, name, *arguments):
    """What `run(...arguments)` returns."""
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(60)
        link.connect(str(home.path / "run" / f"door-{name}"))
        link.sendall(json.dumps(arguments).encode() + b"\n")
        return json.load(link.makefile("rb"))
