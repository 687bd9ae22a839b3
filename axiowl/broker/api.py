"""A client's calls. Plain sends go straight onto the pipeline with no task of their own; other calls each get one."""

from functools import partial

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.pipeline.graph import own_fault
from axiowl.pipeline.send import MAX_TARGETS, Result, Send, read_send
from axiowl.providers.base import Caller
from axiowl.service import reading
from axiowl.service.core import Core, Party
from axiowl.service.operations import WAITS, perform
from axiowl.wire.connection import Connection
from axiowl.wire.frames import decode, encode

# Past either of these, the connection is not read. So a flood fills its own socket, and not others' commits.
_CALLS_IN_HAND = 256
_BYTES_IN_HAND = 2 * 2**20
_OPEN_WAITS = 10_000
_LOANS_REMEMBERED = 4096


class ApiSession:
    def __init__(self, core: Core, connection: Connection, caller: Caller) -> None:
        self._core, self._connection, self._party = core, connection, Party(caller)
        self._calls = self._bytes = 0
        self._waits: dict[int, anyio.CancelScope] = {}
        self._loans: dict[int, set[str]] = {}
        """What recent calls lent, in case the caller gave one up just as its answer left."""
        connection.on_lines, connection.on_close = self._receive, self._leave

    def _receive(self, lines: list[bytes]) -> None:
        sends = []
        for line in lines:
            request = decode(line)
            op, number = request.get("op"), request.get("id")
            if type(number) is not int or type(op) is not str:
                raise _not_a_request()
            if op == "abandon":
                self._abandon(request.get("call"))
            elif op in WAITS:
                self._start_wait(number, request)
            else:
                self._calls += 1
                self._bytes += (size := len(line))
                if op == "send" and "asking" not in request:
                    sends.append(read_send(request, self._party.caller, partial(self._finish, number, size)))
                    continue
                if op == "send_many":
                    sends += self._read_many(number, size, request.get("sends"))
                    continue
                if sends:  # keep the order in which they came
                    self._core.pipeline.submit(sends)
                    sends = []
                self._core.tasks.spawn(self._call, number, size, request)
        if sends:
            self._core.pipeline.submit(sends)
        if self._calls > _CALLS_IN_HAND or self._bytes > _BYTES_IN_HAND:
            self._connection.hold_reading(True)

    def _read_many(self, number: int, size: int, requests: object) -> list[Send]:
        """Sends to one target each, which stand alone and are answered together."""
        if not isinstance(requests, list) or not 0 < len(requests) <= MAX_TARGETS or {*map(type, requests)} != {dict}:
            raise _not_a_request()
        left = len(requests)
        self._calls += left - 1  # each counts as a call in hand, or a flood of batches would delay every other caller

        def done(_: Result) -> None:
            nonlocal left
            if not (left := left - 1):
                results = (send.result or [] for send in sends)
                answers = [{"error": r.as_json()} if isinstance(r, AxiOwlError) else r[0] for r in results]
                self._calls -= len(sends) - 1
                sends.clear()  # each refers to this function, so their bodies would wait for the cycle collector
                self._finish(number, size, answers)

        sends = [read_send(fields, self._party.caller, done) for fields in requests]
        return sends

    async def _call(self, number: int, size: int, request: Json) -> None:
        self._finish(number, size, await self._perform(request))
        if self._connection.closed:
            reading.leave(self._core, self._party)

    def _finish(self, number: int, size: int, result: object) -> None:
        self._calls -= 1
        self._bytes -= size
        self._answer(number, result)
        if self._calls <= _CALLS_IN_HAND and self._bytes <= _BYTES_IN_HAND:
            self._connection.hold_reading(False)

    def _start_wait(self, number: int, request: Json) -> None:
        if len(self._waits) >= _OPEN_WAITS:
            self._answer(number, AxiOwlError("queue_full", "This client has too many open waits.", "End some first."))
        else:
            self._waits[number] = scope = anyio.CancelScope()
            self._core.tasks.spawn(self._wait, number, request, scope)

    async def _wait(self, number: int, request: Json, scope: anyio.CancelScope) -> None:
        party = Party(self._party.caller, asked=self._party.asked, turn=self._connection.turn)
        try:
            with scope:
                result = await self._perform(request, party)
                self._answer(number, result)
        finally:
            self._waits.pop(number, None)
            if scope.cancel_called:
                reading.give_back(self._core, party, set(party.lent))
            elif party.lent:
                self._party.lent |= party.lent
                self._loans[number] = party.lent
                if len(self._loans) > _LOANS_REMEMBERED:
                    del self._loans[next(iter(self._loans))]

    async def _perform(self, request: Json, party: Party | None = None) -> object:
        try:
            return await perform(self._core, party or self._party, request)
        except Exception as error:
            return own_fault(error)

    def _answer(self, number: int, result: object) -> None:
        failed = isinstance(result, AxiOwlError)
        try:
            line = encode({"id": number, "error": result.as_json()} if failed else {"id": number, "result": result})  # type: ignore[attr-defined]
        except AxiOwlError as error:
            line = encode({"id": number, "error": error.as_json()})
        # The last call in hand has no others to share a write with.
        (self._connection.write_soon if self._calls else self._connection.write)(line)

    def _abandon(self, number: object) -> None:
        if isinstance(number, int):
            if scope := self._waits.get(number):
                scope.cancel()
            reading.give_back(self._core, self._party, self._loans.pop(number, set()))

    def _leave(self) -> None:
        for scope in self._waits.values():
            scope.cancel()
        # After the calls that came just before the close, which may say that mail was written.
        self._core.tasks.spawn(self._leave_soon)

    async def _leave_soon(self) -> None:
        reading.leave(self._core, self._party)


def _not_a_request() -> AxiOwlError:
    return AxiOwlError("bad_request", "That is not a request.", "Use axiowl.AsyncClient.")
