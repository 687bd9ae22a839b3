"""Stage 5: answer each caller, and wake whoever waits on a message or a lane. Nothing here polls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator

from axiowl.outbox.commit import Outbox
from axiowl.outbox.message import Message
from axiowl.outbox.transaction import Transaction
from axiowl.pipeline.send import Send


def answer(sends: list[Send]) -> None:
    for send in sends:
        assert send.result is not None
        send.done(send.result)


class Watch:
    """Set when a commit touches what it watches, and `matters` agrees."""

    def __init__(self, matters: Callable[[Message], bool]) -> None:
        self.matters = matters
        self.event = asyncio.Event()


class Watches:
    def __init__(self, outbox: Outbox) -> None:
        self._watches: dict[str, list[Watch]] = {}
        outbox.listeners.append(self._on_commit)

    @contextlib.contextmanager
    def watch(self, keys: Iterable[str], matters: Callable[[Message], bool]) -> Iterator[asyncio.Event]:
        """Keys are message ids and lanes. Enter this before reading the present state, so that no change is missed."""
        watch, unique = Watch(matters), set(keys)
        for key in unique:
            self._watches.setdefault(key, []).append(watch)
        try:
            yield watch.event
        finally:
            for key in unique:
                self._watches[key].remove(watch)
                if not self._watches[key]:
                    del self._watches[key]

    def wake(self, key: str) -> None:
        """Have those who watch this look again, though nothing was committed."""
        for watch in self._watches.get(key, ()):
            watch.event.set()

    def foretell(self, sends: list[Send]) -> None:
        """Wake the readers of these mailboxes now, so that their reads queue behind the sends and share the commit."""
        for send in sends if self._watches else ():
            for offer in send.intake.offers if send.intake else ():
                if type(offer.draft) is tuple and (message := offer.draft[0]).is_for_mailbox:
                    self.wake(message.lane)

    def _on_commit(self, txn: Transaction) -> None:
        if watches := self._watches:
            for message in (*txn.added, *txn.moved):
                for key in (message.id, message.lane):
                    for watch in watches.get(key, ()):
                        if watch.matters(message):
                            watch.event.set()
