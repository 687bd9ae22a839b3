"""An edge for a provider that is only files, so that tests can make it misbehave. See tests/rig/puppet.py."""

import asyncio
import json
import threading
from typing import ClassVar

import anyio

from axiowl.model import Reach, Sighting, new_id
from axiowl.providers.base import Edge, Outcome, Rating, Support, Verdict


class PuppetEdge(Edge):
    support: ClassVar = {"puppet": Support(*[Rating.EXPERIMENTAL] * 7)}
    methods = ("file",)
    shell_variables = ("PUPPET_SESSION_ID",)
    max_text_bytes = 500_000
    max_wait_seconds = 2.0

    def _path(self, session_id, suffix):
        return self.home / "puppet" / f"{session_id}.{suffix}"

    def _state(self, session_id):
        path = self._path(session_id, "json")
        return json.loads(path.read_text("utf-8")) if path.exists() else None

    def _append(self, session_id, suffix, parcel):
        with self._path(session_id, suffix).open("a") as file:
            file.write(json.dumps({"id": parcel.message_id, "text": parcel.text}) + "\n")

    async def discover(self):
        return [await self.probe(path.stem) for path in (self.home / "puppet").glob("*.json")]

    async def probe(self, session_id):
        if not (state := self._state(session_id)):
            return None
        reach = Reach(state.get("reach", "wakes_now"))
        is_open = reach != Reach.ON_RESUME
        return Sighting("puppet", session_id, state["title"], "", reach, is_open, problem=state.get("problem", ""))

    async def deliver(self, parcel):
        mode = self._state(parcel.session_id)["mode"]
        if mode == "busy":
            return Outcome(Verdict.NOT_SENT, "the session is busy", retry_in=0.05)
        if mode == "hold" and not parcel.released:
            return Outcome(Verdict.HELD, "it would run unrestricted")
        if mode == "broken":
            raise RuntimeError("SECRET")
        if mode == "quoting":
            raise ValueError(parcel.text)
        if mode == "cancelled":
            raise asyncio.CancelledError
        await parcel.begin("file", "a mark")
        if mode == "typing":
            return Outcome(Verdict.NOT_SENT, "its user is typing", retry_in=0.05, untouched=True)
        if mode in ("slow", "opaque"):
            await anyio.sleep(0.02)
        self._append(parcel.session_id, "handed", parcel)
        if mode == "put_off":
            return Outcome(Verdict.NOT_SENT, "its user is typing", retry_in=0.01, untouched=True)
        if mode in ("ok", "hold", "hang_up", "hang", "slow", "opaque"):
            self._append(parcel.session_id, "transcript", parcel)
        if mode == "opaque":
            await anyio.sleep(0.02)
            return Outcome(Verdict.SEEN, "the puppet showed it")
        if mode == "stuck":
            await anyio.to_thread.run_sync(threading.Event().wait)
        if mode == "hang":
            await anyio.sleep_forever()
        if mode == "hang_up":
            raise ConnectionResetError(104, "Connection reset by peer")
        return Outcome(Verdict.REFUSED if mode == "refuse" else Verdict.ACCEPTED, f"the puppet said {mode}")

    async def confirm(self, parcel):
        assert (parcel.method, parcel.mark) == ("file", "a mark")
        mode, transcript = self._state(parcel.session_id)["mode"], self._path(parcel.session_id, "transcript")
        if mode in ("swallow", "hang_up", "hang", "opaque"):
            return Outcome(Verdict.POSSIBLY_SENT, "no trace of it")
        if transcript.exists() and f'"id": "{parcel.message_id}"' in transcript.read_text():
            return Outcome(Verdict.SEEN, "in the transcript")
        return Outcome(Verdict.NOT_SENT, "it is not in the transcript")

    async def identify(self, call):
        return Sighting("puppet", call.meta["puppet"]) if "puppet" in call.meta else None

    async def create(self, provider, name, folder, greeting):
        if name == "nameless":
            return None
        session_id = new_id()
        self._path(session_id, "json").write_text(json.dumps({"title": name, "mode": "ok"}))
        return await self.probe(session_id)
