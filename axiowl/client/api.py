"""The Python clients. Both connect at their first call, and start the broker when it is not running."""

import functools
import os
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from axiowl.client.calls import Calls
from axiowl.client.link import AsyncLink, BlockingLink
from axiowl.client.records import AgentInfo, Answer, Created, Mail, Receipt
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot

__all__ = ["AgentInfo", "Answer", "AsyncClient", "AxiOwlError", "Client", "Created", "Mail", "Receipt"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class AsyncClient(Calls):
    """For asyncio. Any number of tasks may share one. `home` is the state root, if not the default."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._own_link = AsyncLink(StateRoot(home))
        super().__init__(self._own_link)

    async def aclose(self) -> None:
        await self._own_link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _blocking(
    method: Callable[Concatenate[Calls, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate["Client", _P], _T]:
    def run(self: "Client", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            method(self._calls, *arguments, **options).send(None)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        raise AssertionError("a blocking link never suspends")

    functools.update_wrapper(run, method)
    return run


class Client:
    """The blocking twin of AsyncClient. Any number of threads may share one."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._link = BlockingLink(StateRoot(home))
        self._calls = Calls(self._link)

    call = _blocking(Calls.call)
    send = _blocking(Calls.send)
    send_many = _blocking(Calls.send_many)
    ask = _blocking(Calls.ask)
    wait = _blocking(Calls.wait)
    reply = _blocking(Calls.reply)
    inbox = _blocking(Calls.inbox)
    status = _blocking(Calls.status)
    cancel = _blocking(Calls.cancel)
    agents = _blocking(Calls.agents)
    create = _blocking(Calls.create)

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
