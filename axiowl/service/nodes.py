"""Adding, checking and removing nodes, joining a fleet, and the operator's controls over mail that has crossed."""

import os
import re
import time

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, Agent, Json, State, iso
from axiowl.outbox import relay
from axiowl.outbox.lines import EVENTS
from axiowl.outbox.message import Phase, require
from axiowl.registry.nodes import NATS, SSH, Node, checked_node_id
from axiowl.registry.watched import Patch
from axiowl.relay import membership
from axiowl.service import agents, reading, sending
from axiowl.service.core import Core, Party
from axiowl.text import one_line

_STEPS = {
    "reach": (),
    "host key": ("host_key_unknown", "host_key_changed"),
    "login": ("login_failed",),
    "remote program": ("remote_program_missing", "unexpected_output", "bad_frame", "frame_too_large"),
    "versions": ("version_mismatch",),
    "far gate": ("remote_disabled", "node_disabled", "wrong_node"),
}
"""What dialling a node does, in order, with the errors of each step."""


async def nodes(core: Core, party: Party) -> list[Json]:
    return [_describe(core, row) for row in core.nodes.rows.values()]


async def add_node(
    core: Core,
    party: Party,
    node: str,
    host: str | None,
    ssh_user: str | None,
    key_path: str | None,
    port: int | None,
    command: str | None,
    host_key: str | None,
    ssh_agent: str | None,
) -> Json:
    """Adding a node again changes only what is given."""
    node = checked_node_id(node)
    given = {"host": host, "ssh_user": ssh_user, "key_path": key_path, "command": command, "host_key": host_key}
    cells: Json = {name: value.strip() for name, value in given.items() if value is not None}
    _check(cells, port)
    cells |= {} if port is None else {"port": port}
    if node == core.remote.fleet.name or (node in core.nodes.rows and core.nodes.rows[node].carrier != SSH):
        raise AxiOwlError(
            "name_taken", f"{node} names a node of the fleet.", "A node has one carrier. Use another --id."
        )

    def change(patch: Patch[Node]) -> Node:
        old = patch.get(node) or Node(node, node, first_seen_at=iso(time.time()))
        row = old._replace(**cells)
        return patch.put(row if row.route == old.route else row._replace(last_verified_at="", last_error=""))

    core.remote.ssh_agent = ssh_agent or core.remote.ssh_agent
    row = await core.nodes.edit(change)
    core.outbox.record(EVENTS, "node_added", {"node_id": node, "host": row.host})
    core.remote.follow()
    return _describe(core, row)


def _check(cells: Json, port: int | None) -> None:
    for name, value in cells.items():
        if (
            not value.isprintable()
            or len(value) > 4096
            or (name in ("host", "ssh_user") and re.search(r"^-|\s", value))
        ):
            raise AxiOwlError("bad_request", f"{value[:40]!r} cannot be a node's {name}.", "Correct it.")
    if "@" in cells.get("host", ""):
        raise AxiOwlError("bad_request", "The host has a user in it.", "Give the user with --ssh-user.")
    if port is not None and not 0 < port <= 65535:
        raise AxiOwlError("bad_request", f"{port} is not a port.", "Give a number from 1 to 65535.")
    if cells.get("host_key") and not re.fullmatch(r"SHA256:[A-Za-z0-9+/]{43}", cells["host_key"]):
        raise AxiOwlError(
            "bad_request", "That is not a host key's fingerprint.", "`ssh-keygen -lf KEY.pub` prints one."
        )
    if cells.get("key_path") and not os.path.isfile(cells["key_path"]):
        raise AxiOwlError("bad_file", f"{cells['key_path']} is not a file.", "Give the private key's path.")


async def verify_node(core: Core, party: Party, node: str, ssh_agent: str | None) -> Json:
    """The steps that passed, up to the one that failed, if any."""
    node = agents.known_node(core, node)
    core.remote.ssh_agent = ssh_agent or core.remote.ssh_agent
    started = anyio.current_time()
    error = await core.remote.verify(node)
    row, link = core.nodes.rows.get(node) or Node(node), core.remote.links.get(node)
    names = list(_STEPS) if row.is_dialled else ["reach", "versions", "far gate"]
    failed = error and next((name for name in names if error.code in _STEPS[name]), "reach")
    details = {
        "reach": row.host or ("through the fleet" if row.carrier == NATS else "it has dialled in"),
        "host key": row.host_key or "as in known_hosts",
        "login": row.ssh_user,
        "remote program": row.command or "axiowl",
        "versions": f"AxiOwl {one_line(link.version)}" if link and link.version else "",
        "far gate": "open",
    }
    passed = names[: names.index(failed)] if failed else names
    steps = [{"step": name, "ok": True, "detail": details[name]} for name in passed]
    steps += [{"step": failed, "ok": False, "detail": error.code}] if error else []
    report = {"node_id": node, "ok": not error, "steps": steps, "seconds": round(anyio.current_time() - started, 3)}
    core.outbox.record(EVENTS, "node_verified", report)
    return report | {"last_verified_at": row.last_verified_at} | ({"error": error.as_json()} if error else {})


async def remove_node(core: Core, party: Party, node: str) -> Json:
    node = agents.known_node(core, node)
    await _remove(core, {node})
    return {"node_id": node, "removed": True}


async def _remove(core: Core, gone: set[str]) -> None:
    """With their agents. Mail that waits for them fails, and mail that has crossed is uncertain."""
    lanes = [lane for lane, row in core.registry.rows.items() if row.node_id in gone]

    def remove_agents(patch: Patch[Agent]) -> None:
        for lane in lanes:
            patch.remove(lane)

    def remove_nodes(patch: Patch[Node]) -> None:
        for node in gone:
            patch.remove(node)

    await core.nodes.edit(remove_nodes)
    core.remote.follow()
    await core.registry.edit(remove_agents)
    core.registry.nodes -= gone
    for lane in [lane for lane in core.outbox.tally.lanes if lane.partition("/")[0] in gone]:
        await agents.fail_mail(core, lane)
    for node in gone:
        await _forget(core, node)


async def _forget(core: Core, node: str) -> None:
    while await core.outbox.write(lambda txn: relay.change_store(txn, node, "", f"node {node} was removed")):
        pass
    await core.outbox.write(lambda txn: relay.forget(txn, node))
    core.outbox.record(EVENTS, "node_removed", {"node_id": node})


async def join_fleet(
    core: Core, party: Party, node: str, url: str, creds: str | None, nkey: str | None, ca: str | None, no_tls: bool
) -> Json:
    await anyio.to_thread.run_sync(membership.import_carrier)
    await core.remote.fleet.join(wanted := membership.checked(node, url, creds, nkey, ca, no_tls))
    core.outbox.record(EVENTS, "fleet_joined", {"node_id": wanted.name, "servers": wanted.servers})
    return {"node_id": wanted.name, "servers": wanted.servers, "nodes": len(_members(core))}


async def leave_fleet(core: Core, party: Party) -> Json:
    if not (name := core.remote.fleet.name) and not core.remote.fleet.trouble:
        raise AxiOwlError("wrong_state", "This node is in no fleet.", "`axiowl node join` joins one.")
    untold = await core.remote.fleet.leave()
    await _remove(core, _members(core))
    core.outbox.record(EVENTS, "fleet_left", {"node_id": name})
    return {"node_id": name, "left": True, "problem": untold and f"The fleet was not told: {untold.message}"}


def _members(core: Core) -> set[str]:
    return {row.node_id for row in core.nodes.rows.values() if row.carrier == NATS}


def _describe(core: Core, row: Node) -> Json:
    link = core.remote.links.get(row.node_id)
    carrier = link and link.carrier()
    is_up = bool(link and carrier and (carrier.dialled_in or not link.trouble))
    return row._asdict() | {
        "link": "up" if is_up else "down",
        "reason": "" if is_up else core.remote.waits_for(row.node_id),
    }


async def cancel(core: Core, party: Party, message_id: str) -> Json:
    return await _steer(core, "cancel", message_id) or await sending.cancel(core, party, message_id)


async def retry(core: Core, party: Party, message_id: str) -> Json:
    return await _steer(core, "retry", message_id) or await sending.retry(core, party, message_id)


async def release(core: Core, party: Party, message_id: str) -> Json:
    return await _steer(core, "release", message_id) or await sending.release(core, party, message_id)


async def _steer(core: Core, op: str, message_id: str) -> Json | None:
    """Have another node do it, if that node has the message."""
    (message,) = await core.outbox.read(require, [message_id])
    if (node := message.node) == LOCAL:
        return None
    revision = relay.far_revision(message)
    is_there = {
        "cancel": message.phase in (Phase.ATTEMPT, Phase.FAR),
        "retry": message.phase == Phase.DOUBT and revision,
        "release": message.phase == Phase.FAR and message.state == State.HELD,
    }
    if not is_there[op]:
        return None
    frame = await core.remote.call(node, op, {"message_id": message.id, "revision": revision})
    await core.outbox.write(lambda txn: relay.apply(txn, node, [frame]))
    return reading.describe(core, *await core.outbox.read(require, [message.id]))
