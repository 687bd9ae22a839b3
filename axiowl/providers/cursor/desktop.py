"""`cursor desktop`, Cursor's own route into an editor chat. It exists only behind a setting and a rollout flag."""

import json
from collections.abc import Mapping
from pathlib import Path

from axiowl.host import children
from axiowl.providers.base import Outcome, Parcel, Verdict
from axiowl.providers.transcripts import record, text_at

METHOD = "desktop"
BUSY = "the chat is busy"
MAX_TEXT_BYTES = 250_000
"""A request may be 256 KiB, with the text in it as JSON."""
_LISTED_AT_MOST = 200
_TIMEOUT = 30.0
_LOOK_AGAIN = 15.0
"""Each look starts the editor's command line, which is Electron."""
_NOT_SHOWN = Outcome(Verdict.NOT_SENT, "no Cursor window has this chat's folder open", _LOOK_AGAIN, untouched=True)


def is_offered(home: Path, env: Mapping[str, str]) -> bool:
    """Without one of these files `desktop` is no subcommand. They hold a token, so they are never read."""
    folder = Path(env.get("CURSOR_DESKTOP_BRIDGE_DIR") or home / ".cursor" / "desktop-bridge")
    return any(folder.glob("*.json"))


async def deliver(parcel: Parcel, program: str, env: Mapping[str, str]) -> Outcome:
    if len(json.dumps(parcel.text, ensure_ascii=False).encode()) > MAX_TEXT_BYTES + 10_000:
        return Outcome(Verdict.NOT_SENT, "it is too large for `cursor desktop`, so it waits for the chat's next turn")
    if obstacle := await _obstacle(parcel.session_id, program, env):
        return obstacle
    await parcel.begin(METHOD, "")
    command = [program, "desktop", "send", parcel.session_id, "--stdin", "--json"]
    try:
        ended = await children.run(command, env=env, timeout=_TIMEOUT, stdin=parcel.text.encode())
    except TimeoutError:
        return Outcome(Verdict.POSSIBLY_SENT, "`cursor desktop send` did not end in time")
    match text_at(record(ended.stdout.encode()), "status"):
        case "submitted" | "queued" as status:
            return Outcome(Verdict.ACCEPTED, f"Cursor {status} it")
        case "unknown-thread":
            return _NOT_SHOWN
        case "not-sendable":
            return Outcome(Verdict.REFUSED, "Cursor takes no messages for a draft or a Claude Code thread")
    return Outcome(Verdict.POSSIBLY_SENT, "`cursor desktop send` did not say that it arrived")


async def _obstacle(chat_id: str, program: str, env: Mapping[str, str]) -> Outcome | None:
    """Cursor would queue mail for a busy chat, where it could no longer be cancelled."""
    try:
        threads = json.loads(
            (await children.run([program, "desktop", "ls", "--json"], env=env, timeout=_TIMEOUT)).stdout
        )
    except (OSError, ValueError):
        threads = None
    if not isinstance(threads, list):
        return Outcome(Verdict.NOT_SENT, "`cursor desktop` does not answer; it waits for the next turn", _LOOK_AGAIN)
    statuses = {text_at(thread, "id"): text_at(thread, "status") for thread in threads}
    if statuses.get(chat_id) == "running":
        return Outcome(Verdict.NOT_SENT, BUSY)
    return None if chat_id in statuses or len(threads) >= _LISTED_AT_MOST else _NOT_SHOWN
