"""Which parts of a transaction run on the loop, and which on the database's thread.

Two threads that both run Python trade its lock at every statement. So the statements of brief jobs run on the loop,
and their commit on the thread, while the loop prepares the next. With one caller there is nothing to prepare, and on a
quick disk the way to the thread and back takes as long as the sync. Then the commit stays on the loop too.
"""

from axiowl.outbox.transaction import Transaction

BRIEF_MESSAGES, BRIEF_BYTES = 512, 2 * 2**20
"""A few milliseconds of work."""
BRIEF_JOBS = 4
_QUICK_SECONDS = 0.0005
_CROWD = 16


def is_brief(messages: int, size: int) -> bool:
    return messages <= BRIEF_MESSAGES and size <= BRIEF_BYTES


def needs_head_start(txn: Transaction) -> bool:
    """So many callers are about that the loop will be too busy to let the thread begin.

    Not where mail also moves on, as to another node: the loop is then the slower of the two, and must not wait.
    """
    return len(txn.added) >= _CROWD and not txn.moved


class Pace:
    """What the latest commits have shown of the callers and the disk."""

    def __init__(self) -> None:
        self._was_lone = self._disk_is_quick = False

    def may_commit_on_loop(self, txn: Transaction) -> bool:
        return self._disk_is_quick and self._was_lone and _is_lone(txn)

    def note(self, txn: Transaction, synced: bool, seconds: float) -> None:
        self._was_lone = _is_lone(txn)
        if synced and (txn.added or txn.moved):  # any other commit may never have reached the disk
            self._disk_is_quick = seconds < _QUICK_SECONDS


def _is_lone(txn: Transaction) -> bool:
    """At most one send, with the question that it answers and its loan to a reader."""
    return len(txn.added) <= 1 and len(txn.moved) <= 2
