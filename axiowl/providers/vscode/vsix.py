"""The bridge extension as a VSIX, and installing it through each build's own command line."""

import io
import json
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from axiowl.errors import AxiOwlError
from axiowl.host import children, files
from axiowl.host.paths import StateRoot
from axiowl.providers import bridge
from axiowl.providers.base import EdgeHost
from axiowl.providers.steps import Step, Wiring
from axiowl.providers.vscode.places import PROGRAMS

PUBLISHER, NAME = "axiowl", "bridge"
EXTENSION_ID = f"{PUBLISHER}.{NAME}"
_TIMEOUT = 120

_MANIFEST = {
    "publisher": PUBLISHER,
    "name": NAME,
    "displayName": "AxiOwl",
    "description": "Lets AxiOwl deliver messages to this window's chats. `axiowl setup --remove` uninstalls it.",
    "engines": {"vscode": "^1.114.0"},
    "main": "extension.js",
    "activationEvents": ["onStartupFinished"],
    # A remote window keeps its chats on the user's own machine, which is also where the broker runs.
    "extensionKind": ["ui", "workspace"],
    "contributes": {"mcpServerDefinitionProviders": [{"id": "axiowl", "label": "AxiOwl"}]},
}
_PACKAGE = """<?xml version="1.0" encoding="utf-8"?>
<PackageManifest Version="2.0.0" xmlns="http://schemas.microsoft.com/developer/vsx-schema/2011">
  <Metadata><Identity Language="en-US" Id="{name}" Version="{version}" Publisher="{publisher}"/></Metadata>
  <Installation><InstallationTarget Id="Microsoft.VisualStudio.Code"/></Installation>
  <Assets><Asset Type="Microsoft.VisualStudio.Code.Manifest" Path="extension/package.json"/></Assets>
</PackageManifest>
"""


def path_in(root: StateRoot) -> Path:
    return Path(root.join("setup", "axiowl-bridge.vsix"))


def build(wiring: Wiring) -> tuple[str, bytes]:
    """The extension's version and its package. The version is a checksum, so it tells whether an install is current."""
    config = {"endpoint": wiring.root.endpoint, "mcp": wiring.command("mcp")}
    script = bridge.script(__package__, "extension.js", config)
    version = f"0.1.{zlib.crc32((json.dumps(_MANIFEST) + script).encode())}"
    package = io.BytesIO()
    with zipfile.ZipFile(package, "w") as archive:
        archive.writestr("extension.vsixmanifest", _PACKAGE.format(version=version, name=NAME, publisher=PUBLISHER))
        archive.writestr("extension/package.json", json.dumps(_MANIFEST | {"version": version}, indent=2))
        archive.writestr("extension/extension.js", script)
    return version, package.getvalue()


def steps(host: EdgeHost, wiring: Wiring) -> list[Step]:
    """One for each build on PATH, since each has extensions of its own."""
    env = host.environment()
    found = [host.program(), *(shutil.which(name, path=env.get("PATH", "")) for name in PROGRAMS)]
    return [Installed(program, env, wiring) for program in dict.fromkeys(found) if program]


@dataclass(frozen=True)
class Installed:
    program: str
    env: dict[str, str]
    wiring: Wiring

    @property
    def path(self) -> Path:
        return path_in(self.wiring.root)

    @property
    def summary(self) -> str:
        return f"the extension {EXTENSION_ID} in {Path(self.program).stem}"

    async def is_done(self) -> bool:
        return self.path.exists() and await self._version() == build(self.wiring)[0]

    async def is_present(self) -> bool:
        return bool(await self._version())

    async def apply(self) -> None:
        self.wiring.root.create()
        files.replace(self.path, build(self.wiring)[1])
        await self._run("--install-extension", str(self.path), "--force")

    async def undo(self) -> None:
        await self._run("--uninstall-extension", EXTENSION_ID)
        self.path.unlink(missing_ok=True)

    async def _version(self) -> str:
        listed = (line.partition("@") for line in (await self._run("--list-extensions", "--show-versions")).split())
        return next((version for name, _, version in listed if name == EXTENSION_ID), "")

    async def _run(self, *words: str) -> str:
        hint = f"Run `{Path(self.program).stem} {' '.join(words)}` to see why."
        try:
            done = await children.run([self.program, *words], env=self.env, timeout=_TIMEOUT)
        except OSError as error:
            raise AxiOwlError("provider_failed", f"{self.program} did not run to its end.", hint) from error
        if done.status:
            raise AxiOwlError("provider_failed", f"{self.program} {words[0]} exited with {done.status}.", hint)
        return done.stdout
