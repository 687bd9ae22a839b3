"""Mail between nodes, in the outbox: handing it over, taking it in once and in order, and its states coming back.

The receiver commits a message, or its refusal, before it answers. So the origin may send a message again as often as it
likes, for as long as the receiver's store is the one that it first sent it to.
"""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import orjson

from axiowl.errors import AxiOwlError
from axiowl.model import DEAD, LOCAL, Json, State, may_move
from axiowl.outbox import intake
from axiowl.outbox.intake import Intake
from axiowl.outbox.message import ON_LANE, Hold, Message, Phase, find_all, on_lane, select
from axiowl.outbox.transaction import PAUSED, Transaction
from axiowl.outbox.upkeep import CHUNK, expire_if_due, take
from axiowl.text import one_line

WINDOW_MESSAGES, WINDOW_BYTES = 2048, 8 * 2**20
"""What one lane may have unacknowledged."""
NOT_YET = frozenset({"gap", "queue_full"})
"""Refusals that are not final."""
_REPORTS = 2048
_LATE_SECONDS = 5
"""After a message's time has run out, how long its node still has to say what became of it."""
_CROSSED = (Phase.ATTEMPT, Phase.FAR, Phase.DOUBT)
_ENDS = {"expired": State.EXPIRED, "cancelled": State.CANCELLED}
_PHASES = {State.SEEN: Phase.DONE, State.UNCERTAIN: Phase.DOUBT} | dict.fromkeys(DEAD, Phase.DONE)


class Parcel(NamedTuple):
    message: Message
    body: bytes
    after: str
    """The unacknowledged message before it on its lane."""


class Arrival(NamedTuple):
    intake: Intake
    after: str


# The origin.


def begin(
    txn: Transaction, node: str, store: str, method: str, lanes: list[str], messages: int, size: int
) -> tuple[list[Parcel], dict[str, bool]]:
    """Commit the attempts that these lanes' windows have room for, until about this much is in hand.

    Also returns each lane that it has finished with, and whether mail still waits there.
    """
    parcels: list[Parcel] = []
    finished: dict[str, bool] = {}
    if store_of(txn.db, node) != store:
        return parcels, dict.fromkeys(lanes, True)
    query = f"SELECT count(*), total(size), max(seq) FROM messages WHERE lane = ? AND phase = 'attempt' AND {ON_LANE}"
    for lane in lanes:
        open_messages, open_bytes, last = txn.db.execute(query, (lane,)).fetchone()
        chosen: list[Message] = []
        waits = False
        for message in on_lane(txn.db, lane, Phase.QUEUED):
            if waits := bool(message.hold) or open_messages >= WINDOW_MESSAGES or open_bytes >= WINDOW_BYTES:
                break
            chosen.append(message)
            open_messages, open_bytes = open_messages + 1, open_bytes + message.size
            messages, size = messages - 1, size - message.size
            if messages <= 0 or size <= 0:
                break
        after = next(select(txn.db, "seq = ?", last)).id if last and chosen else ""
        parcels += _parcels(txn.db, _hand_over(txn, chosen, method), after)
        if messages <= 0 or size <= 0:
            break
        finished[lane] = waits or txn.tally.paused
    return parcels, finished


def _hand_over(txn: Transaction, messages: list[Message], method: str) -> list[Message]:
    begun = []
    for message in messages:
        if expire_if_due(txn, message):
            continue
        if txn.tally.paused and Hold.PAUSE not in message.released:
            txn.move(message, State.HELD, Phase.QUEUED, PAUSED, hold=Hold.PAUSE, stir=False)
            break
        if message.sender_node != LOCAL:
            txn.move(message, State.FAILED, Phase.DONE, "its sender is on another node, and mail makes one hop")
            continue
        reason = f"being sent to node {message.node}"
        facts = {"edge": "remote", "method": method}
        txn.move(message, State.ACCEPTED, Phase.ATTEMPT, reason, event="handoff_started", stir=False, **facts)
        begun.append(message)
    return begun


def unacknowledged(db: sqlite3.Connection, node: str, store: str, lane: str, limit: int) -> list[Parcel]:
    if store_of(db, node) != store:
        return []
    return _parcels(db, list(itertools.islice(on_lane(db, lane, Phase.ATTEMPT), limit)), "")


def _parcels(db: sqlite3.Connection, messages: list[Message], after: str) -> list[Parcel]:
    query = "SELECT seq, body FROM contents WHERE seq IN (SELECT value FROM json_each(?))"
    bodies = dict(db.execute(query, (_listed(message.seq for message in messages),)))
    before = [after, *(message.id for message in messages)]
    return [Parcel(message, bodies[message.seq], after) for message, after in zip(messages, before, strict=False)]


def give_up_late(txn: Transaction, lane: str) -> bool:
    """Unanswered mail whose time has run out is uncertain. Returns whether any is still unanswered."""
    attempts = list(on_lane(txn.db, lane, Phase.ATTEMPT))
    late = [message for message in attempts if 0 < message.expires_at < txn.now - _LATE_SECONDS]
    for message in late:
        reason = f"its time ran out before node {message.node} said whether it had arrived"
        txn.move(message, State.UNCERTAIN, Phase.DOUBT, reason)
    return len(late) < len(attempts)


def apply(txn: Transaction, node: str, frames: list[Json]) -> None:
    """Take a node's `ack`, `report` and `refused` frames. Those that are old, repeated or not its own do nothing."""
    store, found = store_of(txn.db, node), find_all(txn.db, [frame["id"] for frame in frames])
    for frame in frames:
        message = found.get(frame["id"])
        if not message or message.node != node or message.phase not in _CROSSED or frame["store"] != store:
            continue
        if frame["type"] != "refused":
            _follow(txn, message, frame)
        elif not far_revision(message):
            reason = f"{frame['code']}: node {node} refused it: {one_line(frame['message'], 1000).rstrip('.')}"
            txn.move(message, _ENDS.get(frame["code"], State.FAILED), Phase.DONE, reason, edge="remote")


def _follow(txn: Transaction, message: Message, frame: Json) -> None:
    # Only the reply's own arrival makes a message `replied` here, or a wait would end with nothing to show.
    state = State.SEEN if frame["state"] == State.REPLIED else frame["state"]
    if frame["revision"] <= far_revision(message) or not may_move(message.state, state):
        return
    message.mark = f'["remote","{frame["revision"]}"]'
    where = f"committed on node {message.node}" if state == State.ACCEPTED else f"on node {message.node}"
    reason, hold = f"{where}: {one_line(frame['reason'], 1000)}", Hold.PROVIDER if state == State.HELD else ""
    event = "committed_on_node" if state == State.ACCEPTED else ""
    txn.move(message, state, _PHASES.get(state, Phase.FAR), reason, event=event, hold=hold, stir=False, edge="remote")


def far_revision(message: Message) -> int:
    """Of the last state that its node gave. 0 until that node is known to have it."""
    return int(orjson.loads(message.mark)[1]) if message.mark else 0


def store_of(db: sqlite3.Connection, node: str) -> str:
    row = db.execute("SELECT store FROM peers WHERE node = ?", (node,)).fetchone()
    return row[0] if row else ""


def nodes_with(db: sqlite3.Connection, store: str) -> list[str]:
    return [node for (node,) in db.execute("SELECT node FROM peers WHERE store = ?", (store,))]


def change_store(txn: Transaction, node: str, store: str, reason: str) -> bool:
    """All that the old store had or may have had becomes uncertain. Returns whether to call this again."""
    where = f"lane > ? AND lane < ? AND {ON_LANE} AND (phase IN ('attempt', 'far') OR phase = 'doubt' AND mark != '')"
    crossed = take(select(txn.db, where, f"{node}/", f"{node}0"))
    for message in crossed:
        message.mark = ""
        txn.move(message, State.UNCERTAIN, Phase.DOUBT, reason)
    more = len(crossed) == CHUNK
    query = "INSERT INTO peers VALUES (?1, ?2, '{}') ON CONFLICT DO UPDATE SET store = ?2"
    txn.db.execute(query, (node, "" if more else store))
    return more


def far_aliases(db: sqlite3.Connection, node: str) -> dict[str, list[str]]:
    row = db.execute("SELECT aliases FROM peers WHERE node = ?", (node,)).fetchone()
    aliases: dict[str, list[str]] = orjson.loads(row[0]) if row else {}
    return aliases


def set_far_aliases(txn: Transaction, node: str, aliases: dict[str, list[str]]) -> None:
    query = "INSERT INTO peers VALUES (?1, '', ?2) ON CONFLICT DO UPDATE SET aliases = ?2"
    txn.db.execute(query, (node, orjson.dumps(aliases).decode()))


def forget(txn: Transaction, node: str) -> None:
    """Its refusals stay, in case it is added again while a copy of a refused message is still on its way."""
    for table in ("peers", "correspondents"):
        txn.db.execute(f"DELETE FROM {table} WHERE node = ?", (node,))
    txn.db.execute("UPDATE messages SET report_due = 0 WHERE origin = ? AND report_due", (node,))


# The receiver.


def correspondents(db: sqlite3.Connection, node: str) -> set[str]:
    return {lane for (lane,) in db.execute("SELECT lane FROM correspondents WHERE node = ?", (node,))}


def receive(txn: Transaction, node: str, arrivals: list[Arrival]) -> dict[str, Message | AxiOwlError]:
    """Accept or refuse each message whose predecessor has been. Returns what to answer, by id."""
    ids = {arrival.intake.offers[0].message_id: arrival for arrival in arrivals}
    named = [*ids, *({arrival.after for arrival in arrivals} - ids.keys())]
    known = {key: message for key, message in find_all(txn.db, named).items() if message.origin == node}
    query = "SELECT id, code, message FROM refusals WHERE node = ? AND id IN (SELECT value FROM json_each(?))"
    refused = {key: AxiOwlError(code, text) for key, code, text in txn.db.execute(query, (node, _listed(named)))}
    # A cancel comes out of turn, so it says nothing of the messages before it.
    settled = {"", *known, *(key for key, error in refused.items() if error.code != "cancelled")}
    answers: dict[str, Message | AxiOwlError] = {}
    due: list[Intake] = []

    def accept_due() -> None:
        for each, result in zip(due, intake.accept(txn, due), strict=True):
            key, draft = each.offers[0].message_id, each.offers[0].draft
            if not isinstance(result, AxiOwlError):
                answers[key] = known[key] if key in known or isinstance(draft, AxiOwlError) else draft[0]
                continue
            answers[key] = result
            if result.code in NOT_YET:
                settled.discard(key)
            elif key not in known:
                refuse(txn, node, key, result)
        due.clear()

    all_fit = _all_fit(txn, ids.values())
    for key, arrival in ids.items():
        if key in refused and key not in known:
            answers[key] = refused[key]
        elif arrival.after not in settled and key not in known:
            answers[key] = AxiOwlError("gap", f"Message {arrival.after} comes first, and has not arrived.")
        else:
            due.append(arrival.intake)
            settled.add(key)
            if not all_fit:
                accept_due()
    accept_due()
    return answers


def _all_fit(txn: Transaction, arrivals: Iterable[Arrival]) -> bool:
    """If not, they are taken one by one, so that none passes one that must wait."""
    drafts = [draft[0] for each in arrivals if not isinstance(draft := each.intake.offers[0].draft, AxiOwlError)]
    size, tally, settings = sum(message.size for message in drafts), txn.tally, txn.settings
    for lane, count in Counter(message.lane for message in drafts).items():
        waiting, waiting_bytes = tally.lanes.get(lane) or (0, 0)
        if waiting + count > settings.backlog_messages or waiting_bytes + size > settings.backlog_bytes:
            return False
    return tally.total_bytes + size <= settings.backlog_total_bytes


def refuse(txn: Transaction, node: str, message_id: str, error: AxiOwlError) -> None:
    """Kept, so that a late copy of a message that its sender knows to have failed is refused too."""
    txn.db.execute("DELETE FROM refusals WHERE at < ?", (txn.now - txn.settings.retention_messages,))
    values = (node, message_id, error.code, error.message, txn.now)
    txn.db.execute("INSERT OR IGNORE INTO refusals VALUES (?, ?, ?, ?, ?)", values)


def revision(message: Message) -> int:
    """Rises with each change to a message, so that its origin can tell the later of two states."""
    return int(message.trail.rpartition(" ")[2])


def reports_due(db: sqlite3.Connection, node: str) -> list[Message]:
    return list(select(db, "origin = ? AND report_due LIMIT ?", node, _REPORTS))


def noted(txn: Transaction, node: str, frames: list[Json]) -> None:
    """A message that has changed again since stays due."""
    query = (
        "UPDATE messages SET report_due = 0 WHERE seq IN (SELECT seq FROM json_each(?) AS noted CROSS JOIN messages "
        "ON messages.id = noted.key WHERE origin = ? AND trail LIKE '% ' || noted.value)"
    )
    txn.db.execute(query, (orjson.dumps({frame["id"]: frame["revision"] for frame in frames}).decode(), node))


def _listed(values: Iterable[object]) -> str:
    return orjson.dumps(list(values)).decode()
