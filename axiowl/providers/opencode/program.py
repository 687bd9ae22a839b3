"""What is asked of the `opencode` program itself, when no running copy can be asked."""

import base64
import contextlib
import http.client
import json
import os
import re
import secrets
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlencode

import anyio
import psutil
from anyio.streams.buffered import BufferedByteReceiveStream

from axiowl.errors import AxiOwlError
from axiowl.host import children
from axiowl.model import Json
from axiowl.providers import transcripts
from axiowl.providers.opencode.store import Session

_SECONDS = 100.0
"""With any plugin present, a start may wait this long for an npm install that cannot succeed offline."""


def resume_arguments(session: Session, settings: Json) -> list[str]:
    """Run it in the session's folder: from any other, `run` answers and then hangs."""
    arguments = ["run", f"--session={session.session_id}", "--dir=.", "--format=json"]
    arguments += [f"--{name}={settings[name]}" for name in ("agent", "variant") if name in settings]
    if model := settings.get("model"):
        arguments.append(f"--model={model['providerID']}/{model['modelID']}")
    return arguments


def session_in(event: Json) -> str:
    """An error names the session too, even if it came before the message was stored."""
    return "" if event.get("type") == "error" else transcripts.text_at(event, "sessionID")


async def rules_of(program: str, env: Mapping[str, str], session: Session, agent: str) -> list[Json] | None:
    """The permission rules that a resume would run under. None if OpenCode cannot say, as for a deleted agent."""

    async def debug(*words: str) -> Json:
        command = [program, "debug", *words]
        ended = await children.run(command, env=env, cwd=session.folder, timeout=_SECONDS)
        return transcripts.record(ended.stdout.encode())

    with contextlib.suppress(OSError):
        agent = agent or transcripts.text_at(await debug("config"), "default_agent") or "build"
        if isinstance(rules := (await debug("agent", agent)).get("permission"), list):
            return [*rules, *json.loads(session.rules or "[]")]
    return None


def is_unrestricted(rules: list[Json]) -> bool:
    """OpenCode has no sandbox. Its defaults ask only before leaving the project, and these rules drop even that."""

    def allows(permission: str) -> bool:
        general = [r for r in rules if r.get("pattern") == "*" and fnmatchcase(permission, str(r.get("permission")))]
        return bool(general) and general[-1].get("action") == "allow"

    return allows("bash") and allows("external_directory")


async def request(program: str, env: Mapping[str, str], folder: str, method: str, path: str, body: Json) -> Json:
    """One request to an `opencode serve` of our own, on loopback and behind a password. Raises `provider_failed`."""
    password = secrets.token_urlsafe()
    own = {**env, "OPENCODE_SERVER_USERNAME": "opencode", "OPENCODE_SERVER_PASSWORD": password}
    command = [program, "serve", "--pure", "--hostname=127.0.0.1", "--port=0"]
    try:
        async with children.child(command, env=own, cwd=folder) as server:
            assert server.stdout
            lines = BufferedByteReceiveStream(server.stdout)
            with anyio.fail_after(_SECONDS):
                while not (ready := re.search(rb"http://127\.0\.0\.1:(\d+)", await lines.receive_until(b"\n", 65536))):
                    pass
            address = f"{path}?{urlencode({'directory': folder})}"
            answer = await anyio.to_thread.run_sync(_ask, int(ready[1]), password, method, address, body)
            await _let_go(server.pid, env)
            return answer
    except (OSError, http.client.HTTPException, anyio.IncompleteRead, anyio.DelimiterNotFound) as error:
        message = f"`opencode serve` failed in {folder}: {str(error) or 'it did not answer'}."
        raise AxiOwlError("provider_failed", message, "Check that `opencode` starts in that folder.") from error


async def _let_go(pid: int, env: Mapping[str, str]) -> None:
    """OpenCode 1.19.5 installs packages in the background under a lock. Ended then, it stalls every start for 60 s."""
    home = Path(env.get("USERPROFILE" if os.name == "nt" else "HOME") or Path.home())
    locks = Path(env.get("XDG_STATE_HOME") or home / ".local" / "state") / "opencode" / "locks"
    free_looks = 0
    with anyio.move_on_after(_SECONDS), contextlib.suppress(psutil.Error):
        while free_looks < 10:  # it may not have taken the lock yet
            await anyio.sleep(0.1)
            tree = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
            owners = (transcripts.record(transcripts.read(meta)).get("pid") for meta in locks.glob("*/meta.json"))
            free_looks = 0 if any(owner in tree for owner in owners) else free_looks + 1


def _ask(port: int, password: str, method: str, address: str, body: Json) -> Json:
    login = base64.b64encode(f"opencode:{password}".encode()).decode()
    headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, address, json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(f"it answered with status {response.status}")
        return transcripts.record(response.read())
