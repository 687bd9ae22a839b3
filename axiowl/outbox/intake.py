"""Accepting sends: repeats and keys first, then refusals, backlog limits, the loop brake, and linking replies."""

from typing import NamedTuple

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Identity, Json, State, may_move
from axiowl.outbox import brake
from axiowl.outbox.lines import DELIVERY, Facts
from axiowl.outbox.message import Content, Message, Phase, find, find_all, select, status_of
from axiowl.outbox.transaction import Transaction


class Offer(NamedTuple):
    """One target of a send."""

    message_id: str
    address: str
    key: str
    draft: tuple[Message, Content] | AxiOwlError
    facts: Facts
    """For the evidence: how the sender and the target were resolved."""


class Intake(NamedTuple):
    """One send. Its offers are all accepted or all refused."""

    offers: list[Offer]
    digest: str
    receipt_for: str
    origin: str = ""


def accept(txn: Transaction, intakes: list[Intake]) -> list[list[Json] | AxiOwlError]:
    """The receipts, or the refusal, of each send."""
    highest = txn.tally.highest_id
    ids = [offer.message_id for intake in intakes for offer in intake.offers if offer.message_id <= highest]
    known = find_all(txn.db, ids) if ids else {}
    keyed: dict[str, Message] = {}
    results: list[list[Json] | AxiOwlError] = []
    for intake in intakes:
        try:
            plan = _plan(txn, intake, known, keyed)
        except AxiOwlError as error:
            _record_refusal(txn, intake, error)
            results.append(error)
            continue
        receipts = []
        for offer, (message, content) in zip(intake.offers, plan, strict=True):
            if content:
                receipts.append(_admit(txn, message, content, offer.facts))
                known[message.id] = keyed[message.key] = message
            else:
                txn.record(
                    DELIVERY, "duplicate", {"message_id": message.id, "to": message.to_name, **dict(offer.facts)}
                )
                receipts.append(status_of(message, duplicate=offer.message_id != message.id))
        results.append(receipts)
    txn.save_added()
    return results


def _plan(
    txn: Transaction, intake: Intake, known: dict[str, Message], keyed: dict[str, Message]
) -> list[tuple[Message, Content | None]]:
    """Each offer's new message and content, or the earlier message that it repeats. Changes nothing."""
    plan: list[tuple[Message, Content | None]] = []
    fresh: dict[str, Message] = {}
    settings, tally = txn.settings, txn.tally
    total = tally.total_bytes
    for offer in intake.offers:
        earlier = known.get(offer.message_id)
        if not earlier and offer.key:
            earlier = keyed.get(offer.key) or next(select(txn.db, "key = ? AND key != ''", offer.key), None)
        if earlier:
            if (earlier.digest, earlier.receipt_for, earlier.origin) != (
                intake.digest,
                intake.receipt_for,
                intake.origin,
            ):
                text = f"That key or id already sent other content, as message {earlier.id}."
                raise AxiOwlError("key_conflict", text, "Use a new key for new content.")
            fresh.setdefault(earlier.lane, earlier)
            plan.append((earlier, None))
            continue
        if isinstance(offer.draft, AxiOwlError):
            raise offer.draft
        message = offer.draft[0]
        if message.lane in fresh:  # one session named twice in one send
            plan.append((fresh[message.lane], None))
            continue
        fresh[message.lane] = message
        waiting, size = tally.lanes.get(message.lane) or (0, 0)
        total += message.size
        if waiting >= settings.backlog_messages:
            raise _full(f"{message.target} has {waiting:,} messages waiting", "backlog.messages")
        if size + message.size > settings.backlog_bytes:
            raise _full(f"{message.target} has {size:,} bytes waiting", "backlog.bytes")
        if total > settings.backlog_total_bytes:
            raise _full(f"{tally.total_bytes:,} bytes are waiting in all", "backlog.total_bytes")
        plan.append(offer.draft)
    return plan


def _full(what: str, setting: str) -> AxiOwlError:
    return AxiOwlError("queue_full", f"{what}, and `{setting}` allows no more.", "Try again once some has been read.")


def _admit(txn: Transaction, message: Message, content: Content, facts: Facts) -> Json:
    message.created_at = txn.now
    if message.sender_provider != MAILBOX:
        brake.apply(txn, message)
    if message.node != LOCAL:
        txn.db.execute("INSERT OR IGNORE INTO correspondents VALUES (?, ?)", (message.node, message.sender_lane))
    original = None
    if message.receipt_for:
        txn.save_added()
        if original := find(txn.db, message.receipt_for):
            message.run_id = message.run_id or original.run_id
    txn.add(message, content, facts)
    if original and _answers(message, original):
        original.reply_id = message.id
        txn.move(original, State.REPLIED, Phase.DONE, "its target replied", reply_id=message.id)
    # A receipt speaks of the handoff to AxiOwl alone, even where the same commit filled a mailbox.
    receipt = status_of(message)
    if not message.hold:
        receipt["state"] = State.ACCEPTED
    if message.receipt_for and not original:
        receipt["warning"] = "`receipt_for` names no known message, so this ends no one's wait. Check that id."
    return receipt


def _answers(reply: Message, original: Message) -> bool:
    return (
        (reply.sender_lane, reply.lane) == (original.lane, original.sender_lane)
        and (original.provider == MAILBOX or reply.identity == Identity.PROVIDER)
        and may_move(original.state, State.REPLIED)
    )


def _record_refusal(txn: Transaction, intake: Intake, error: AxiOwlError) -> None:
    for offer in intake.offers:
        fields = {
            "message_id": offer.message_id,
            "to": offer.address[:200],
            **dict(offer.facts),
            "handoff_started": False,
        }
        if not isinstance(offer.draft, AxiOwlError):
            message = offer.draft[0]
            fields |= {"from": message.sender_name, "provider": message.provider, "node_id": message.node}
            fields |= {"provider_session_id": message.session_id, "body_bytes": message.size}
        refusal = {"code": error.code, "message": error.message}
        txn.record(DELIVERY, "refused", fields | {"body_sha256": intake.digest or None, "error": refusal})
