"""The broker's side of the sidecars: whether the app is open, and sending and creating through `agentapi`."""

import contextlib

import anyio
import psutil

from axiowl.errors import AxiOwlError
from axiowl.providers.antigravity import sidecar
from axiowl.providers.base import EdgeHost, Outcome, Parcel, Verdict
from axiowl.providers.bridge import Bridge, BridgeError, BridgeLost
from axiowl.providers.transcripts import text_at

METHOD = "agentapi"
_NOT_CONNECTED = Outcome(Verdict.NOT_SENT, "Antigravity's sidecar has not connected yet", untouched=True)
_CALL_SECONDS = sidecar.AGENTAPI_SECONDS + 5
_START_SECONDS = 45.0
"""The app takes about ten seconds to notice a new sidecar."""


class Sidecars:
    def __init__(self, host: EdgeHost) -> None:
        self._host = host
        self._bridges: list[Bridge] = []

    async def serve(self, bridge: Bridge) -> None:
        self._bridges.append(bridge)
        try:
            self._host.nudge()
            async for _ in bridge:
                pass
        finally:
            self._bridges.remove(bridge)

    def open_since(self) -> float | None:
        """When the oldest running sidecar started; None while the app is closed. It blocks.

        A fresh broker has no bridge yet, so it looks for the process. The parent is checked because on Windows a
        sidecar cannot tell that its app was killed.
        """
        started = []
        for pid in [bridge.pid for bridge in self._bridges] or psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if {sidecar.__name__, self._host.root.path} <= set(process.cmdline()) and process.parent():
                    started.append(process.create_time())
        return min(started, default=None)

    async def deliver(self, parcel: Parcel) -> Outcome:
        if "\0" in parcel.text:
            return Outcome(Verdict.REFUSED, "agentapi takes its text as an argument, which cannot hold a NUL character")
        if not self._bridges:
            return _NOT_CONNECTED
        await parcel.begin(METHOD, "")
        if not (bridge := next((bridge for bridge in reversed(self._bridges) if not bridge.closed), None)):
            return _NOT_CONNECTED
        try:
            params = {"conversation": parcel.session_id, "text": parcel.text}
            result = await bridge.call("send", params, timeout=_CALL_SECONDS)
        except (BridgeLost, BridgeError):
            return Outcome(Verdict.POSSIBLY_SENT, "Antigravity's sidecar did not say what became of it")
        if not result.get("started"):
            return Outcome(Verdict.NOT_SENT, "Antigravity's sidecar cannot run agentapi", retry_in=60, untouched=True)
        if result.get("conversation") != parcel.session_id:
            return Outcome(Verdict.POSSIBLY_SENT, "agentapi did not acknowledge it")
        return Outcome(Verdict.ACCEPTED, "agentapi acknowledged it")

    async def create(self, folder: str, title: str, greeting: str) -> str:
        """Through the sidecar of this folder, once the app has started it. Empty if no id came back."""
        with anyio.move_on_after(_START_SECONDS):
            while not self._bridge_for(folder):
                await anyio.sleep(0.1)
        if not (bridge := self._bridge_for(folder)):
            hint = "Look for the sidecar in the app's settings, and turn it on."
            raise AxiOwlError("provider_failed", f"Antigravity did not start the sidecar for {folder}.", hint)
        try:
            result = await bridge.call("create", {"title": title, "text": greeting}, timeout=_CALL_SECONDS)
        except (BridgeLost, BridgeError):
            return ""
        if not result.get("started"):
            raise AxiOwlError("provider_failed", "Antigravity's sidecar cannot run agentapi.", "Restart Antigravity.")
        return text_at(result, "conversation")

    def _bridge_for(self, folder: str) -> Bridge | None:
        return next((bridge for bridge in self._bridges if bridge.info.get("folder") == folder), None)
