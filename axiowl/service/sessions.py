"""Creating and renaming agents, and knowing which one an MCP call comes from."""

import os

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Agent, Identity, Json, Sighting, new_id
from axiowl.outbox import ledgers
from axiowl.outbox.lines import CREATES
from axiowl.pipeline.send import Sender
from axiowl.providers.base import Edge, ToolCall
from axiowl.providers.discovery import describe
from axiowl.providers.edges import check_fits, check_provider
from axiowl.registry.agents import checked_name, is_mailbox
from axiowl.registry.enrollment import enrolled, is_storable
from axiowl.registry.watched import Patch
from axiowl.service import agents
from axiowl.service.core import Core, Party
from axiowl.settings import body_too_large
from axiowl.text import one_line

_GREETING = "AxiOwl started this session so that it can be sent messages. There is nothing to do yet. Answer: ready."
_ENVELOPE_BYTES = 2000


async def create(
    core: Core,
    party: Party,
    request_id: str,
    provider: str,
    name: str,
    body: str | None,
    folder: str,
    sender: str | None,
) -> Json:
    """`name@node` creates on that node. The first message takes the request's id, so a repeat is harmless."""
    check_provider(provider)
    address = core.resolver.parse(checked_name(name))
    if body is not None:
        _check_body(core, provider, body)
    if sender is not None:
        await core.repairer.find_sender(sender)
    if address.node == LOCAL:
        result = await create_here(core, request_id, provider, address.name, folder)
    else:
        arguments = {"request_id": request_id, "provider": provider, "name": address.name, "folder": folder}
        result = await core.remote.call(address.node, "create", arguments) | {"node_id": address.node}
    if body is not None and (session := result["provider_session_id"]):
        to = session if address.node == LOCAL else f"{session}@{address.node}"
        fields = {"ids": [request_id], "to": [to], "body": body, "from": sender}
        await core.pipeline.send(fields, party.caller, party.sender)
        result["message_id"] = request_id
    return result


async def create_here(core: Core, request_id: str, provider: str, name: str, folder: str) -> Json:
    asked = {"display_name": name, "provider": provider, "node_id": LOCAL, "folder": folder}
    pending = asked | {"state": "pending", "provider_session_id": None, "message_id": None}
    earlier = await core.outbox.write(
        lambda txn: ledgers.begin_create(txn, request_id, asked), sync=provider != MAILBOX
    )
    if earlier and "error" in earlier:
        raise AxiOwlError(**earlier["error"])
    if earlier or (earlier is not None and provider != MAILBOX):
        return earlier or pending | {"reason": "the broker stopped before the provider gave a session id"}
    try:
        if provider == MAILBOX:
            agent: Agent | None = await ensure_mailbox(core, name)
        else:
            agent = await _start_session(core, request_id, provider, name, folder)
    except Exception as cause:
        error = _provider_failed(provider, cause)
        await core.outbox.insist(lambda txn: ledgers.end_create(txn, request_id, "failed", {"error": error.as_json()}))
        raise error from None
    result = pending | {"reason": "the provider gave no session id; `axiowl discover` may find it later"}
    if agent:
        found = {name: getattr(agent, name) for name in ("display_name", "provider", "provider_session_id")}
        result = pending | found | {"state": "enrolled", "reason": ""}
    await core.outbox.insist(
        lambda txn: ledgers.end_create(txn, request_id, result["state"] or "", result), sync=provider != MAILBOX
    )
    return dict(result)


async def ensure_mailbox(core: Core, name: str) -> Agent:
    """The mailbox of this name, made if it is missing."""

    def existing(rows: list[Agent]) -> Agent | None:
        return next(filter(is_mailbox, rows), None)

    def change(patch: Patch[Agent]) -> Agent:
        made = enrolled(None, Sighting(MAILBOX, new_id(), name), LOCAL, "create")
        return existing(core.registry.named(patch, name)) or patch.put(made)

    if found := existing(core.registry.matches(name := checked_name(name))):
        return found
    if disabled := existing(core.registry.matches(name, disabled=True)):
        raise agents.name_taken(name, disabled)
    agents.check_name_is_free(core, name)
    return await core.registry.edit(change)


async def rename(core: Core, party: Party, target: str, name: str) -> Json:
    agent, name = agents.not_the_operator(await core.repairer.find(target)), checked_name(name)
    agents.check_name_is_free(core, name, agent)
    if agent.node_id == LOCAL:
        try:
            with anyio.fail_after(core.config.settings.delivery_prepare_timeout):
                edge = core.edges.of(agent.provider)
                kept = one_line(await edge.rename(agent.provider, agent.provider_session_id, name))
        except Exception as error:
            raise _provider_failed(agent.provider, error) from None
    else:
        renamed = await core.remote.call(agent.node_id, "rename", {"target": agent.provider_session_id, "name": name})
        kept = renamed["display_name"]
    title = "" if agent.provider == MAILBOX else kept
    return await agents.update(
        core, agent, "agent_renamed", lambda r: r._replace(display_name=kept, provider_title=title)
    )


async def identify(core: Core, call: ToolCall, mailbox: str | None) -> tuple[Sender, float]:
    """The sender of an MCP call, registered on first use, and how long its host lets a tool wait."""
    refusal = AxiOwlError(
        "sender_unresolved",
        "The host did not say which session is calling, so no reply could reach it.",
        "Run `axiowl setup` for this host, or start the server as `axiowl mcp --as NAME` to use a mailbox.",
    )
    for edge in core.edges.all():
        try:
            seen = await edge.identify(call)
        except AxiOwlError as error:
            refusal = error
            break
        if seen and is_storable(seen.session_id):
            return Sender(await _registered(core, seen), Identity.PROVIDER.value, "host"), edge.max_wait_seconds
    if mailbox:
        return Sender.claimed(await ensure_mailbox(core, mailbox), "as"), Edge.max_wait_seconds
    raise refusal


async def _registered(core: Core, seen: Sighting) -> Agent:
    if not (agent := core.registry.rows.get(core.registry.lane(seen.provider, seen.session_id))):
        fuller = await core.discovery.probe(enrolled(None, seen, LOCAL, ""), timeout=2)
        (agent,) = await core.discovery.enroll([fuller or seen], "mcp")
    if not agent.enabled:
        hint = f"The operator can run `axiowl registry enable {agent.provider_session_id}`."
        raise AxiOwlError("sender_unresolved", "This session is disabled, so no reply could reach it.", hint)
    return agent


async def _start_session(core: Core, request_id: str, provider: str, name: str, folder: str) -> Agent | None:
    if not os.path.isdir(folder):
        raise AxiOwlError("bad_request", f"{folder} is not a folder.", "Give the session's folder with --cwd.")
    if core.registry.matches(name):
        await core.discovery.scan()
        agents.check_name_is_free(core, name)
    core.outbox.record(CREATES, "handoff_started", {"create_id": request_id, "edge": provider})
    with anyio.fail_after(core.config.settings.delivery_prepare_timeout * 2):
        seen = await core.edges.of(provider).create(provider, name, folder, _GREETING)
    if not seen or not is_storable(seen.session_id):
        return None

    def change(patch: Patch[Agent]) -> Agent:
        assert seen
        row = enrolled(patch.get(core.registry.lane(seen.provider, seen.session_id)), seen, LOCAL, "create")
        # Where the vendor did not keep the name as its title, it is the person's, which discovery leaves alone.
        title = name if one_line(seen.title) == name else ""
        return patch.put(row._replace(display_name=name, provider_title=title, folder=row.folder or folder))

    return await core.registry.edit(change)


def _check_body(core: Core, provider: str, body: str) -> None:
    """Before a session is started for it."""
    if not body.strip():
        raise AxiOwlError("empty_body", "The body is empty.", "Give the first message, or leave it out.")
    if (size := len(body.encode())) > (limit := core.config.settings.body_max_bytes):
        raise body_too_large(limit)
    check_fits(provider, _ENVELOPE_BYTES, size)


def _provider_failed(provider: str, error: Exception) -> AxiOwlError:
    if isinstance(error, AxiOwlError):
        return error
    return AxiOwlError("provider_failed", f"{provider}: {describe(error)}.", "`axiowl doctor` checks the provider.")
