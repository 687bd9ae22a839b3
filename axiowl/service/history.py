"""The operator's view: traces, the end of a log, and a snapshot. None of it changes anything.

Logs are scanned by the command that prints them, so `log` only says how far they can be read.
"""

import heapq
import itertools
import shlex
import time
from collections import Counter
from collections.abc import Mapping

import anyio

from axiowl.errors import AxiOwlError
from axiowl.evidence import timeline
from axiowl.model import DEAD, LOCAL, Agent, Json, Reach, State, iso
from axiowl.outbox import overview
from axiowl.outbox.lines import DELIVERY, LOGS
from axiowl.outbox.message import Hold, Message, Phase, find, in_run, not_found
from axiowl.service.core import Core, Party
from axiowl.service.overview import status
from axiowl.service.reading import describe

_RUN_PAGE = 100
_BODIES_PAGE = 500
_MOST_ROWS = 500
_FAR_SECONDS = 10.0
_FAR_CALLS = 32
"""At once. A node serves only so many, and the rest would wait to be asked again."""
_MISSING = {
    timeline.ROTATED: "have been rotated away or deleted; `retention.log_files` says how many files are kept",
    timeline.UNWRITTEN: "could not be written to the log yet; `axiowl status` says why",
}
_AT_REST = (*DEAD, State.REPLIED)


async def local_trace(core: Core, message_id: str) -> list[Json]:
    """One message's lines in this node's delivery log, oldest first. Empty if it is not known here."""
    if message := await core.outbox.read(find, message_id):
        return (await _trails(core, [message]))[0]
    await core.appender.flush()
    return await anyio.to_thread.run_sync(timeline.recent_lines, core.appender.files[DELIVERY], message_id)


async def trace(core: Core, party: Party, message_id: str) -> list[Json]:
    """The message, and then its reply if it has one."""
    message_id = message_id.strip().lower()
    if message := await core.outbox.read(find, message_id):
        reply = await core.outbox.read(find, message.reply_id)
        return await _traced(core, [message, reply] if reply else [message])
    if lines := await local_trace(core, message_id):
        return [_from_lines(lines)]
    raise not_found(message_id)


async def trace_run(core: Core, party: Party, run_id: str, after: int) -> Json:
    messages = await core.outbox.read(in_run, run_id, after, _RUN_PAGE)
    if not messages and not after:
        hint = "Give the --run-id that it was sent with. `axiowl log --run` also shows refused sends."
        raise AxiOwlError("message_not_found", f"No message has the run id {run_id[:64]!r}.", hint)
    return {"messages": await _traced(core, messages), "next": messages[-1].seq if len(messages) == _RUN_PAGE else None}


async def log(core: Core, party: Party, name: str, after: int | None, agent: str | None) -> Json:
    """The last seq in a log's files; with `after`, once that is another. `names` is what the logs call `agent`."""
    if name not in LOGS:
        raise AxiOwlError("bad_request", f"There is no log {name[:40]!r}.", f"The logs are {', '.join(LOGS)}.")
    if after is None:
        await core.appender.flush()
    while core.appender.written[name] == after:
        await core.appender.grown()
    names = []
    if agent:
        address = core.resolver.parse(agent)
        for row in core.registry.matches(*address) or core.registry.matches(*address, disabled=True):
            names += [row.display_name, row.provider_session_id]
    fault = core.appender.fault
    return {"last": core.appender.written[name], "names": names, "problem": fault and fault.message}


async def bodies(core: Core, party: Party, ids: list[str]) -> list[str | None]:
    """For the first of these messages, as many as fit one answer."""
    return await core.outbox.read(overview.bodies, ids[:_BODIES_PAGE])


async def snapshot(core: Core, party: Party, rows: int) -> Json:
    """Totals, and at most `rows` each of agents (deepest lane first), stuck mail and recent mail."""
    limit, tally = max(1, min(rows, _MOST_ROWS)), core.outbox.tally
    backlog = tally.lanes.copy()  # the original changes under the database's thread
    reach, lanes = _survey(core, backlog, limit)
    mail = await core.outbox.read(overview.overview, tally, [lane for lane in lanes if lane in backlog], limit)
    listed = [_lane(core, core.registry.rows.get(lane), mail.oldest.get(lane), backlog.get(lane)) for lane in lanes]
    state = await status(core, party)
    return {
        "at": iso(time.time()),
        **{name: state[name] for name in ("node_id", "paused", "problems")},
        "counts": state["counts"] | {"lanes": len(backlog), "accepted": tally.last_seq},
        "reach": {kind.value: reach[kind] for kind in Reach},
        "agents": list(filter(None, listed)),
        "stuck": [_summary(core, message) for message in mail.stuck],
        "recent": [_summary(core, message) for message in mail.recent],
    }


def _survey(core: Core, backlog: Mapping[str, list[int]], limit: int) -> tuple[Counter[Reach], list[str]]:
    """How many usable agents have each reach; and the lanes to show: the deepest, then the easiest to reach."""
    directory, live = core.registry.directory, core.discovery.live
    by_reach: dict[Reach, list[str]] = {kind: [] for kind in Reach}
    for lane, seen in live.items():
        if lane in directory.sessions:
            by_reach[seen.reach].append(lane)
    counts = Counter({kind: len(alike) for kind, alike in by_reach.items()})
    counts[Reach.UNREACHABLE] += len(directory.sessions) - counts.total()
    counts[Reach.PULL_ONLY] += len(directory.mailboxes)
    by_reach[Reach.UNREACHABLE] += itertools.islice((lane for lane in directory.sessions if lane not in live), limit)
    by_reach[Reach.PULL_ONLY][:0] = itertools.islice(directory.mailboxes, limit)
    lanes = heapq.nlargest(limit, backlog, key=lambda lane: backlog[lane][0])
    lanes += [lane for alike in by_reach.values() for lane in alike[:limit]]
    return counts, list(dict.fromkeys(lanes))[:limit]


def _lane(core: Core, agent: Agent | None, oldest: Message | None, backlog: list[int] | None) -> Json | None:
    """Mail can outlast its agent's row, if that was deleted by hand."""
    if not agent:
        if not oldest:
            return None
        agent = Agent(oldest.to_name, (), oldest.provider, oldest.session_id, oldest.node, enabled=False)
    waiting, size = backlog if backlog and oldest else (0, 0)
    return {
        **{name: getattr(agent, name) for name in ("display_name", "provider", "provider_session_id", "node_id")},
        "reach": core.discovery.reach(agent) if agent.enabled else Reach.UNREACHABLE,
        "waiting": waiting,
        "waiting_bytes": size,
        "oldest_seconds": oldest and _age(oldest),
        "reason": oldest and describe(core, oldest)["reason"],
    }


def _age(message: Message) -> float:
    return round(max(0.0, time.time() - message.created_at), 3)


def _summary(core: Core, message: Message) -> Json:
    more = {"from_session_id": message.sender_session, "body_bytes": message.size, "age_seconds": _age(message)}
    return describe(core, message) | more


async def _trails(core: Core, messages: list[Message]) -> list[list[Json]]:
    await core.appender.flush()
    file, written = core.appender.files[DELIVERY], core.appender.written[DELIVERY]
    return await anyio.to_thread.run_sync(timeline.trails, file, messages, written)


async def _traced(core: Core, messages: list[Message]) -> list[Json]:
    async def add_stages(traced: Json, message: Message, here: list[Json]) -> None:
        node = message.origin or message.node
        there, notes = ([], []) if node == LOCAL else await _far_lines(core, node, message.id, far_calls)
        for whose, lines in (("", here), (f" on node {node}", there)):
            counts = Counter(line["event"] for line in lines)
            notes += [f"{counts[kind]} of its lines{whose} {why}." for kind, why in _MISSING.items() if counts[kind]]
        traced |= {"stages": timeline.merged(here, there, node, began_here=not message.origin), "notes": notes}

    results = [_summary(core, message) | {"next_step": _next_step(message)} for message in messages]
    trails, far_calls = await _trails(core, messages), anyio.Semaphore(_FAR_CALLS)
    async with anyio.create_task_group() as group:
        for each in zip(results, messages, trails, strict=True):
            group.start_soon(add_stages, *each)
    return results


async def _far_lines(core: Core, node: str, message_id: str, turn: anyio.Semaphore) -> tuple[list[Json], list[str]]:
    """Another node's lines, or a note on why there are none."""
    why = "It did not answer in time."
    with anyio.move_on_after(_FAR_SECONDS):
        try:
            async with turn:
                lines = await core.remote.call(node, "trace", {"message_id": message_id})
        except AxiOwlError as error:
            why = error.message
        else:
            if all(isinstance(each.get("event"), str) and isinstance(each.get("at", 0), str | None) for each in lines):
                return lines, [] if lines else [f"Node {node} has no record of it."]
            why = "Its answer was not a trace."
    return [], [f"Node {node} could not be reached, so its stages are not shown. {why}"]


def _from_lines(lines: list[Json]) -> Json:
    """A send that was refused, or a message that the outbox no longer keeps."""
    known = {name: value for line in lines for name, value in line.items()}
    refused = lines[-1]["event"] == "refused"
    names = ("message_id", "to", "provider", "provider_session_id", "from", "identity", "run_id", "receipt_for")
    return {
        **{name: known.get(name) for name in (*names, "reply_id", "from_session_id", "body_bytes")},
        **{name: known.get(name, LOCAL) for name in ("node_id", "from_node")},
        "state": "refused" if refused else known.get("state"),
        "reason": known["error"]["message"] if refused else known.get("reason", ""),
        "sent_at": lines[0]["at"],
        "next_step": "Nothing was sent. Put that right, and send it again." if refused else None,
        "stages": timeline.merged(lines, [], LOCAL, began_here=True),
        "notes": [] if refused else ["The outbox no longer keeps it, so only its recent lines are shown."],
    }


def _next_step(message: Message) -> str | None:
    """What the operator can do about a message that has not come to rest."""
    cancel = f"`axiowl cancel {message.id}` withdraws it."
    if message.state in _AT_REST:
        return "It will not be delivered. Send it again if it is still wanted." if message.state in DEAD else None
    if message.state == State.SEEN:
        wants_reply = not message.receipt_for and not message.origin
        return f"It has arrived. `axiowl wait {message.id}` waits for a reply." if wants_reply else None
    if message.state == State.UNCERTAIN:
        return f"Look in the session. If it is not there, `axiowl retry {message.id}` sends it again."
    if message.hold == Hold.PAUSE:
        return f"`axiowl resume` ends the pause, and `axiowl release {message.id}` lets this one through."
    if message.phase == Phase.FAR:
        return (
            f"It is on node {message.node}. `axiowl release` and `axiowl cancel` reach it there while the link is up."
        )
    if message.hold == Hold.PROVIDER:
        return "This hold is the provider's own, and can be lifted only in the session."
    if message.hold:
        return f"`axiowl release {message.id}` lets it through, and {cancel}"
    if message.phase == Phase.INBOX:
        return f"`axiowl inbox --as {shlex.quote(message.to_name)}` reads it."
    if message.phase == Phase.LENT:
        return "A reader has it. If that reader ends before writing it out, it is delivered again."
    check = "`axiowl doctor` checks the provider"
    if message.node != LOCAL:
        check = f"`axiowl node verify --id {shlex.quote(message.node)}` checks the link"
    if message.phase != Phase.QUEUED:
        return f"It has left this broker, which is watching for it to arrive. {check}."
    until = f" until {iso(message.expires_at)}" if message.expires_at else ""
    return f"AxiOwl goes on trying{until}. {check}, and {cancel}"
