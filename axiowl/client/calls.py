"""The client's operations, written once over any link: the Python clients and the command line all use these."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from axiowl.client.link import Link
from axiowl.client.records import AgentInfo, Answer, Created, Mail, Receipt
from axiowl.errors import AxiOwlError
from axiowl.model import MAILBOX, Json, State, new_id
from axiowl.settings import MAX_BODY_BYTES, body_over_any_limit, parse_duration
from axiowl.wire.frames import error_from

Duration = float | str
"""Seconds, or text such as "10m"."""
Named = str | Mapping[str, Any]
"""A message's id, or a record that has one."""

_CHUNK_MESSAGES = 256
_CHUNK_CHARACTERS = 2**20
_BATCH_FIELDS = {"to", "body", "from", "sender", "key", "run_id", "receipt_for", "expires", "method"}


def seconds(duration: Duration | None) -> float | None:
    if isinstance(duration, int | float) and duration >= 0:
        return None if duration == float("inf") else float(duration)
    return None if duration is None else parse_duration(duration)


def _id_of(message: Named) -> str:
    return message["message_id"] if isinstance(message, Mapping) else message


class Calls:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.new_id = new_id

    async def call(self, /, op: str, **arguments: Any) -> Any:
        """Any of the broker's operations, by name. Not a stable interface."""
        return await self.link.call({"op": op, **arguments})

    async def send(
        self,
        to: str,
        body: str,
        *,
        sender: str | None = None,
        key: str | None = None,
        run_id: str | None = None,
        receipt_for: str | None = None,
        expires: Duration | None = None,
        method: str | None = None,
        strict: bool = False,
        timeout: Duration = 30,
    ) -> Receipt:
        """Returns once the message is on disk. With `strict`, once the provider has it, else it raises."""
        request = {"op": "send", "ids": [self.new_id()], "to": [to], "body": body, "from": sender}
        if key is not None or run_id or receipt_for or method or expires is not None:
            request |= {"key": key, "run_id": run_id, "receipt_for": receipt_for, "method": method}
            request["expires"] = seconds(expires)  # type: ignore[assignment]
        limit = seconds(timeout) if strict else None
        (receipt,) = await self.link.call(request)
        if strict:
            (receipt,) = await self.arrival([receipt], limit)
            if error := not_arrived(receipt):
                raise error
        return Receipt(receipt)

    async def send_many(self, messages: Iterable[Mapping[str, Any]]) -> list[Receipt | AxiOwlError]:
        """Send each `{to, body, from?, key?, run_id?}` in order. A refusal is returned in its place, not raised."""
        return [result for chunk in self.chunks(messages) for result in await self.send_chunk(chunk)]

    async def ask(
        self,
        to: str | Sequence[str],
        body: str,
        *,
        timeout: Duration | None = 600,
        any: bool = False,
        sender: str | None = None,
        key: str | None = None,
        run_id: str | None = None,
        expires: Duration | None = None,
    ) -> list[Answer]:
        """Send to each target, then `wait`. One bad target refuses them all."""
        limit, targets = seconds(timeout), [to] if isinstance(to, str) else list(to)
        options = {"from": sender, "key": key, "run_id": run_id, "expires": seconds(expires), "asking": True}
        receipts = await self.send_to_all(targets, body, options)
        return await self.wait([receipt["message_id"] for receipt in receipts], timeout=limit, any=any)

    async def wait(
        self, message_ids: Named | Sequence[Named], *, timeout: Duration | None = 600, any: bool = False
    ) -> list[Answer]:
        """One answer per id, once each has a reply or has failed, or time is up: `reply` is None for the silent."""
        named = [message_ids] if isinstance(message_ids, str | Mapping) else message_ids
        answers = await self.gather(list(map(_id_of, named)), timeout, any)
        await self.written([answer["reply"] for answer in answers if answer["reply"]])
        return [Answer(answer) for answer in answers]

    async def reply(self, message_id: Named, body: str, *, sender: str | None = None) -> Receipt:
        """Answer a message's sender, as its target unless `sender` says otherwise."""
        original = _id_of(message_id)
        return Receipt(await self.call("reply", original=original, message_id=self.new_id(), body=body, sender=sender))

    async def inbox(
        self, mailbox: str = MAILBOX, *, wait: Duration | None = 0, limit: int | None = None, peek: bool = False
    ) -> list[Mail]:
        """Take a mailbox's unread mail, oldest first, waiting up to `wait` (None: for ever) for the first."""
        mail = [each async for page in self.pages(mailbox, wait, limit, peek) for each in page]
        if not peek:
            await self.written(mail)
        return [Mail(each) for each in mail]

    async def status(self, message_id: Named) -> Receipt:
        return Receipt((await self.call("statuses", ids=[_id_of(message_id)]))[0])

    async def cancel(self, message_id: Named) -> Receipt:
        """Withdraw a message that has not been handed over or read."""
        return Receipt(await self.call("cancel", message_id=_id_of(message_id)))

    async def agents(self, *, all: bool = False, refresh: bool = True) -> list[AgentInfo]:
        """The enabled, sendable agents, or with `all` every row. `refresh` looks for sessions first."""
        rows: list[AgentInfo] = []
        start: int | None = 0
        while start is not None:
            page = await self.call("agents", everything=all, refresh=refresh and not start, start=start)
            rows += map(AgentInfo, page["agents"])
            start = page["next"]
        return rows

    async def create(
        self,
        provider: str,
        name: str,
        body: str | None = None,
        *,
        cwd: str | os.PathLike[str] | None = None,
        sender: str | None = None,
    ) -> Created:
        """Start a session or make a mailbox, and send it `body`."""
        folder = os.path.abspath(cwd or ".")
        arguments = {"provider": provider, "name": name, "body": body, "folder": folder, "sender": sender}
        return Created(await self.call("create", request_id=self.new_id(), **arguments))

    # The steps that the methods above are made of. The command line prints between them.

    async def send_to_all(self, targets: list[str], body: str, options: Json) -> list[Json]:
        receipts: list[Json] = await self.call(
            "send", ids=[self.new_id() for _ in targets], to=targets, body=body, **options
        )
        return receipts

    async def arrival(self, receipts: list[Json], timeout: float | None) -> list[Json]:
        now = await self.call("arrival", ids=[receipt["message_id"] for receipt in receipts], timeout=timeout)
        return [status | {"duplicate": receipt["duplicate"]} for receipt, status in zip(receipts, now, strict=True)]

    async def gather(self, ids: Sequence[str], timeout: Duration | None, first: bool) -> list[Json]:
        """The replies are lent until `written`."""
        answers: list[Json] = await self.call("wait", ids=list(ids), timeout=seconds(timeout), first=first)
        while late := [answer for answer in answers if answer.pop("reply_follows", False)]:
            more = await self.call("wait", ids=[answer["message_id"] for answer in late], timeout=0.0, first=False)
            for answer, fuller in zip(late, more, strict=True):
                answer.update(fuller)
        return answers

    async def pages(
        self, mailbox: str, wait: Duration | None, limit: int | None, peek: bool, after: int = 0
    ) -> AsyncIterator[list[Json]]:
        """Unread mail, a bounded page at a time. Unless peeked at, each page is lent until `written`."""
        timeout = seconds(wait)
        while limit is None or limit > 0:
            page = await self.call("inbox", mailbox=mailbox, timeout=timeout, limit=limit, peek=peek, after=after)
            if page["mail"]:
                yield page["mail"]
            if not page["more"]:
                return
            timeout, after = 0.0, page["mail"][-1]["position"] if peek else 0
            limit = limit and limit - len(page["mail"])

    async def written(self, mail: list[Json]) -> None:
        if mail:
            await self.link.post({"op": "written", "ids": [each["message_id"] for each in mail]})

    def chunks(self, messages: Iterable[Mapping[str, Any]]) -> Iterator[list[Json | AxiOwlError]]:
        """Messages as requests, in lists that each fit one call."""
        chunk: list[Json | AxiOwlError] = []
        characters = 0
        for message in messages:
            request = self._batch_request(message)
            size = 0 if isinstance(request, AxiOwlError) else len(request["body"])
            if chunk and (len(chunk) == _CHUNK_MESSAGES or characters + size > _CHUNK_CHARACTERS):
                yield chunk
                chunk, characters = [], 0
            chunk.append(request)
            characters += size
        if chunk:
            yield chunk

    def _batch_request(self, message: Mapping[str, Any]) -> Json | AxiOwlError:
        hint = "Each message is an object with `to` and `body`, and may have `from`, `key` and `run_id`."
        if not isinstance(message, dict | Mapping):
            return AxiOwlError("bad_request", "This message is not an object.", hint)
        if unknown := message.keys() - _BATCH_FIELDS:
            return AxiOwlError("bad_request", f"There is no field named {str(min(unknown, key=str))[:40]!r}.", hint)
        request = {**message, "ids": [self.new_id()], "to": [message.get("to", "")], "body": message.get("body", "")}
        if "sender" in request:
            request["from"] = request.pop("sender")
        if not isinstance(request["body"], str):
            return AxiOwlError("bad_request", "`body` must be a string.", hint)
        if len(request["body"]) > MAX_BODY_BYTES:
            return body_over_any_limit()
        if "expires" in request:
            try:
                request["expires"] = seconds(request["expires"])
            except AxiOwlError as error:
                return error
        return request

    async def send_chunk(self, chunk: list[Json | AxiOwlError]) -> list[Receipt | AxiOwlError]:
        sends = [request for request in chunk if not isinstance(request, AxiOwlError)]
        try:
            answers = await self.call("send_many", sends=sends) if sends else []
        except AxiOwlError as error:
            if len(chunk) > 1 and error.exit_status == 2:  # one of them cannot be encoded, and nothing was sent
                return [result for request in chunk for result in await self.send_chunk([request])]
            answers = [{"error": error.as_json()}] * len(sends)
        results = (error_from(answer["error"]) if "error" in answer else Receipt(answer) for answer in answers)
        return [request if isinstance(request, AxiOwlError) else next(results) for request in chunk]


def not_arrived(status: Json) -> AxiOwlError | None:
    """What a strict send raises for a message in this state."""
    message_id, state = status["message_id"], status["state"]
    details = {"message_id": message_id, "state": state}
    if state in (State.ACCEPTED, State.HELD):
        text = f"Message {message_id} is still queued ({state}): {status['reason']}."
        return AxiOwlError("timeout", text, f"`axiowl cancel {message_id}` withdraws it.", **details)
    if state in (State.AT_PROVIDER, State.SEEN, State.REPLIED):
        return None
    text = f"Message {message_id} is {state}: {status['reason']}."
    return AxiOwlError("delivery_failed", text, f"`axiowl trace {message_id}` shows why.", **details)
