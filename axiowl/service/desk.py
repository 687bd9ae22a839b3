"""What other nodes may ask of this one. A node that logged in here may address any agent; others, only some."""

import time
from typing import Any

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, Agent, Json, Sighting, State
from axiowl.outbox import controls, relay
from axiowl.outbox.intake import Intake
from axiowl.outbox.message import Message, find, not_found
from axiowl.outbox.relay import Arrival
from axiowl.outbox.transaction import Transaction
from axiowl.pipeline.graph import own_fault
from axiowl.pipeline.send import Send, Sender
from axiowl.providers.base import Caller
from axiowl.providers.edges import check_provider
from axiowl.providers.table import PROVIDERS
from axiowl.registry.agents import checked_name
from axiowl.registry.watched import Patch
from axiowl.relay import frames, roster
from axiowl.relay.frames import Shape, session, text, truth, uuid, whole, word
from axiowl.service import history, sessions
from axiowl.service.core import Core, Party

_NOBODY = Caller(0, "", {})
_ABOUT_A_MESSAGE = Shape("the call", message_id=uuid, revision=(whole, 0))
_ARGUMENTS = {
    "agents": Shape("the call", scan=(truth, False)),
    "create": Shape("the call", request_id=uuid, provider=word, name=text(500), folder=text(4096)),
    "rename": Shape("the call", target=session, name=text(500)),
    **dict.fromkeys(("trace", "cancel", "retry", "release"), _ABOUT_A_MESSAGE),
}
_PAGE = 1000
_NEED_A_LOGIN = ("create", "rename", "release")


async def draft(core: Core, node: str, dialled_in: bool, mail: list[Json]) -> list[Arrival]:
    """Each message as the outbox takes it. Its envelope is made here, so its sender's node is the link's."""
    if core.config.problem:
        raise core.config.problem
    lane = core.registry.lane
    lanes = [(lane(m["provider"], m["session"]), lane(m["from_provider"], m["from_session"], node)) for m in mail]
    targets = await _targets(core, node, dialled_in, {target for target, _ in lanes})
    unknown = {
        sender: Sighting(frame["from_provider"], frame["from_session"], frame["from_name"])
        for frame, (target, sender) in zip(mail, lanes, strict=True)
        if isinstance(targets[target], Agent) and frame["from_provider"] in PROVIDERS and not _is_enrolled(core, sender)
    }

    def enroll(patch: Patch[Agent]) -> None:
        for key, seen in unknown.items():
            patch.put(roster.far_row(patch.get(key), seen, node, roster.WROTE))

    if unknown:
        await core.registry.edit(enroll)
    rows = core.registry.rows
    return [
        _arrival(core, node, frame, targets[target], rows.get(sender))
        for frame, (target, sender) in zip(mail, lanes, strict=True)
    ]


def _is_enrolled(core: Core, lane: str) -> bool:
    return bool(row := core.registry.rows.get(lane)) and not (row and row.last_error)


def _arrival(core: Core, node: str, frame: Json, target: Agent | AxiOwlError, sender: Agent | None) -> Arrival:
    send = Send(_NOBODY, _unheard, [frame["id"]], [frame["session"]], frame["body"], targets=[target])
    send.run_id, send.receipt_for, send.method = frame["run_id"], frame["receipt_for"], frame["method"]
    send.expires = frame["time_left"] or 0
    if sender and sender.enabled:
        send.sender = Sender(sender, frame["identity"], "link")
        if sender.display_name == sender.provider_title != frame["from_name"]:
            send.sender = send.sender._replace(agent=sender._replace(display_name=frame["from_name"]))
    elif isinstance(target, Agent):
        send.error = AxiOwlError("sender_unresolved", "Its sender is disabled there, or of a provider unknown there.")
    if frame["time_left"] == 0:
        send.error = AxiOwlError("expired", "Its time ran out on the way.")
    offers, digest, receipt_for, _ = core.builder.build(send)
    if not isinstance(drafted := offers[0].draft, AxiOwlError):
        message = drafted[0]
        message.origin = node
        if frame["depth"]:
            now = int(time.time())
            message.depth, message.hops = frame["depth"], " ".join(str(now - age) for age in frame["hop_ages"])
        if not message.is_for_mailbox:
            message.reason = core.dispatcher.waits_for(message)
    return Arrival(Intake(offers, digest, receipt_for, node), frame["after"])


def _unheard(result: object) -> None:
    raise AssertionError("relayed mail is answered by its link")


async def _targets(core: Core, node: str, dialled_in: bool, lanes: set[str]) -> dict[str, Agent | AxiOwlError]:
    if dialled_in and not lanes <= core.registry.rows.keys():
        await core.discovery.scan()
    rows = {lane: core.registry.rows.get(lane) for lane in lanes}
    offered = await _offered(core, node, dialled_in, [row for row in rows.values() if row])
    if core.registry.unreadable and len(offered) < len(lanes):
        raise core.registry.unreadable
    # One answer for an agent that is hidden and one that does not exist, so that a node cannot tell them apart.
    missing = AxiOwlError("not_exposed", f"No such agent is exposed to node {node}; see `axiowl registry expose`.")
    if dialled_in:
        missing = AxiOwlError("target_not_found", "That node has no such agent, or it is disabled.")
    targets: dict[str, Agent | AxiOwlError] = dict.fromkeys(lanes, missing)
    for row in offered:
        unsendable = AxiOwlError("target_not_sendable", row.last_error or "Its row says that it is not sendable.")
        targets[core.registry.key(row)] = row if row.sendable else unsendable
    return targets


async def _offered(core: Core, node: str, dialled_in: bool, rows: list[Agent]) -> list[Agent]:
    """Those that a node may address. Mail makes one hop, so none is on a third node."""

    def is_exposed(row: Agent) -> bool:
        return dialled_in or any(each == "*" or core.remote.node_for(each) == node for each in row.exposed_to)

    rows = [row for row in rows if row.node_id == LOCAL and row.enabled]
    if all(map(is_exposed, rows)):
        return rows
    wrote = await core.outbox.read(relay.correspondents, node)
    return [row for row in rows if is_exposed(row) or core.registry.key(row) in wrote]


async def answer(core: Core, node: str, dialled_in: bool, op: str, arguments: Json) -> Any:
    if op not in _ARGUMENTS:
        raise AxiOwlError("unsupported", f"There is no call {op!r}.", "Install the same version of AxiOwl on both.")
    if op in _NEED_A_LOGIN and not dialled_in:
        raise AxiOwlError("not_exposed", f"Only a node that dials in over SSH may {op}.", "Run it on that node.")
    try:
        return await _answer(core, node, dialled_in, op, _ARGUMENTS[op].read(arguments))
    except Exception as error:
        raise own_fault(error) from None


async def _answer(core: Core, node: str, dialled_in: bool, op: str, asked: Json) -> Any:
    if op == "agents":
        if asked["scan"]:
            await core.discovery.scan()
        return await _list(core, node, dialled_in)
    if op == "create":
        provider, name = check_provider(asked["provider"]), checked_name(asked["name"])
        made = await sessions.create_here(core, asked["request_id"], provider, name, asked["folder"])
        return {
            key: made[key] for key in ("state", "display_name", "provider", "provider_session_id", "folder", "reason")
        }
    if op == "rename":
        renamed = await sessions.rename(core, Party(_NOBODY), f"{asked['target']}@{LOCAL}", asked["name"])
        return {"display_name": renamed["display_name"]}
    if op == "trace":
        message = await core.outbox.read(find, asked["message_id"])
        is_party = message and node in (message.origin, message.node)
        return await history.local_trace(core, asked["message_id"]) if is_party else []
    return await core.outbox.write(lambda txn: _steer(txn, node, op, asked["message_id"], asked["revision"]))


async def _list(core: Core, node: str, dialled_in: bool) -> list[Json]:
    """A page at a time, since a node asks again after each edit of the registry, and sends must go on meanwhile."""
    rows, listed = list(core.registry.rows.values()), list[Json]()
    for start in range(0, len(rows), _PAGE):
        offered = await _offered(core, node, dialled_in, rows[start : start + _PAGE])
        listed += (roster.listed(core.remote.station, row) for row in offered)
        await anyio.lowlevel.checkpoint()
    return listed


def _steer(txn: Transaction, node: str, op: str, message_id: str, revision: int) -> Json:
    """Cancel, retry or release a node's own message. A repeat of the call finds it changed, and does nothing."""
    message: Message | None = find(txn.db, message_id)
    if not message and op == "cancel":
        relay.refuse(txn, node, message_id, refusal := AxiOwlError("cancelled", "The operator cancelled it."))
        return frames.refusal(message_id, refusal, txn.tally.store_id)
    if not message or message.origin != node:
        raise not_found(message_id)
    if op == "cancel":
        message = controls.cancel(txn, message_id)
    elif relay.revision(message) == revision or (op == "release" and message.state == State.HELD):
        message = (controls.retry if op == "retry" else controls.release)(txn, message_id)
    return frames.state("ack", message, txn.tally.store_id)
