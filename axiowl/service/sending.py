"""Sends that need more than the pipeline, and the operator's controls over sent mail."""

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, Json
from axiowl.outbox import controls
from axiowl.outbox.message import require
from axiowl.pipeline.send import Sender
from axiowl.service import reading
from axiowl.service.core import Core, Party


async def send(core: Core, party: Party, fields: Json) -> list[Json]:
    """With `asking`, the replies are kept for this party's wait from the moment that they can exist."""
    if not fields.get("asking"):
        return await core.pipeline.send(fields, party.caller, party.sender)
    ids = set(map(str, fields["ids"]))
    reading.expect(core, party, ids)
    kept: set[str] = set()
    try:
        receipts = await core.pipeline.send(fields, party.caller, party.sender)
        kept = {receipt["message_id"] for receipt in receipts}
        reading.expect(core, party, kept)
        reading.lapse_later(core, party, kept)
        return receipts
    finally:
        reading.unexpect(core, party, ids - kept)


async def reply(core: Core, party: Party, original: str, message_id: str, body: str, sender: str | None) -> Json:
    (question,) = await core.outbox.read(require, [original])
    if not question.sender_lane:
        raise AxiOwlError("target_not_sendable", "That is a notice from AxiOwl.", "Notices take no reply.")
    fields = {"ids": [message_id], "body": body, "receipt_for": question.id, "run_id": question.run_id}
    fields |= {"to": [_address(question.sender_session, question.sender_node)]}
    target = core.registry.rows.get(question.lane) if sender is None else None
    fields["from"] = _address(question.session_id, question.node) if sender is None else sender
    (receipt,) = await core.pipeline.send(fields, party.caller, target and Sender.claimed(target, "reply"))
    return receipt


async def cancel(core: Core, party: Party, message_id: str) -> Json:
    return reading.describe(core, await core.outbox.write(lambda txn: controls.cancel(txn, message_id)))


async def retry(core: Core, party: Party, message_id: str) -> Json:
    return reading.describe(core, await core.outbox.write(lambda txn: controls.retry(txn, message_id)))


async def release(core: Core, party: Party, message_id: str) -> Json:
    return reading.describe(core, await core.outbox.write(lambda txn: controls.release(txn, message_id)))


async def release_all(core: Core, party: Party) -> Json:
    """Only what is held now: a loop that reaches the brake again meanwhile stays held."""
    released, after, until = 0, 0, core.outbox.tally.last_seq
    while held := await core.outbox.write(lambda txn: controls.release_all(txn, after, until)):  # noqa: B023
        released, after = released + len(held), held[-1].seq
    return {"released": released}


async def pause(core: Core, party: Party) -> Json:
    await core.outbox.write(controls.pause)
    return {"paused": True}


async def resume(core: Core, party: Party) -> Json:
    released, more = 0, True
    with core.dispatcher.resuming():
        while more:
            count, more = await core.outbox.write(controls.resume)
            released += count
    return {"paused": False, "released": released}


def _address(session_id: str, node: str) -> str:
    return session_id if node == LOCAL else f"{session_id}@{node}"
