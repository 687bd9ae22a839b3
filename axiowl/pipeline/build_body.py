"""Stage 3: check the body against its limits, and build what each session will see."""

import time
from hashlib import sha256

from axiowl.errors import AxiOwlError
from axiowl.host.config import Config
from axiowl.model import MAILBOX, Agent
from axiowl.outbox.intake import Intake, Offer
from axiowl.outbox.lines import Facts
from axiowl.outbox.message import Content, Message, envelope_of
from axiowl.pipeline.send import Send
from axiowl.providers.edges import check_fits, edge_class
from axiowl.registry.agents import Registry, label
from axiowl.settings import body_too_large


class Builder:
    def __init__(self, config: Config, registry: Registry) -> None:
        self._config, self._lane = config, registry.key

    def build(self, send: Send) -> Intake:
        data = send.body.encode()
        digest = sha256(data).hexdigest() if data else ""
        error = send.error or self._config.problem
        if not error and len(data) > (limit := self._config.settings.body_max_bytes):
            error = body_too_large(limit)
        sender = send.sender
        facts: Facts = ("sender_resolved_by", sender and sender.resolved_by), ("targeted_discovery", send.discovered)
        if send.run_id:
            facts += (("run_id", send.run_id),)
        offers = []
        for index, address in enumerate(send.to):
            message_id, key = send.ids[index], ""
            if send.key and sender:
                key = "\x1f".join((self._lane(sender.agent), send.run_id, address, send.key))
            target = error or send.targets[index]
            draft: tuple[Message, Content] | AxiOwlError
            if isinstance(target, AxiOwlError):
                draft = target
            else:
                try:
                    draft = self._draft(send, target, message_id, key, data, digest)
                except AxiOwlError as refusal:
                    draft = refusal
            offers.append(Offer(message_id, address, key, draft, facts))
        return Intake(offers, digest, send.receipt_for)

    def _draft(
        self, send: Send, target: Agent, message_id: str, key: str, data: bytes, digest: str
    ) -> tuple[Message, Content]:
        assert send.sender
        settings, now = self._config.settings, time.time()
        sender, identity, _ = send.sender
        lifetime = send.expires
        if lifetime is None:
            lifetime = settings.expiry_mailbox if target.provider == MAILBOX else settings.expiry_session
        message = Message(
            message_id,
            self._lane(target),
            target.display_name,
            target.provider,
            target.provider_session_id,
            target.node_id,
            self._lane(sender),
            sender.display_name,
            sender.provider,
            sender.provider_session_id,
            sender.node_id,
            identity,
            len(data),
            digest,
            now,
            send.run_id,
            send.receipt_for,
            key,
            send.method,
        )
        if lifetime:
            message.expires_at = now + lifetime
        head = tail = ""
        # A reply's envelope cannot wait: its row takes on the question's run id, and may be read on the sending node.
        if target.provider != MAILBOX or send.receipt_for:
            head, tail = envelope_of(message, send.body, settings.node_id)
        if target.provider != MAILBOX:
            check_fits(target.provider, len(head.encode()) + len(tail.encode()), len(data))
        if send.method and send.method not in (methods := edge_class(target.provider).methods):
            text = f"{label(target)} ({target.provider}) has no method {send.method!r}."
            raise AxiOwlError("unsupported", text, f"Its methods are: {', '.join(methods)}.")
        return message, Content(head, tail, data)
