"""Group commit: whatever has queued shares one transaction and one sync, with no timer."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host.config import Config
from axiowl.model import Json
from axiowl.outbox import clock, placement
from axiowl.outbox.database import Database
from axiowl.outbox.tally import Tally
from axiowl.outbox.transaction import Transaction

P = ParamSpec("P")
T = TypeVar("T")

IDS_AT_ONCE = 1000


class _Job(NamedTuple):
    work: Callable[[Transaction], Any]
    sync: bool
    brief: bool
    result: "asyncio.Future[Any]"


class _Done(NamedTuple):
    txn: Transaction
    results: list[Any]
    clock_offset: float


class Outbox:
    """A job is a function of a transaction. To refuse, it raises AxiOwlError before it changes anything.

    Each caller waits for its job or is bounded itself, which bounds the queue. A job runs even if its caller is
    cancelled.
    """

    def __init__(self, database: Database, config: Config, tally: Tally, log_floors: dict[str, int]) -> None:
        self.tally = tally
        self.listeners: list[Callable[[Transaction], None]] = []
        """Called on the loop after each commit."""
        self.fault: AxiOwlError | None = None
        """Why the last commit failed, if it did."""
        self._database, self._config, self._log_floors = database, config, log_floors
        self._inode = os.stat(database.path).st_ino
        self._jobs: list[_Job] = []
        self._work = asyncio.Event()
        self._syncing = True
        self._tally_is_stale = self._closed = False
        self._pace = placement.Pace()
        self._clock_offset = clock.offset()

    async def read(
        self, query: Callable[Concatenate[sqlite3.Connection, P], T], /, *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Runs between transactions, so it sees only what is committed."""
        return await self._database.run(query, *arguments)

    def write(self, work: Callable[[Transaction], T], *, sync: bool = True, brief: bool = False) -> "asyncio.Future[T]":
        """Without `sync`, the change survives a killed broker but perhaps not a power cut.

        A `brief` job is small and touches little but fresh pages, so it may run on the loop: see `placement`.
        """
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._closed:
            result.set_exception(_stopping())
        else:
            self._jobs.append(_Job(work, sync, brief, result))
            self._work.set()
        return result

    async def insist(self, work: Callable[[Transaction], T], *, sync: bool = True) -> T:
        """Write what has already happened, trying until the disk takes it."""
        while True:
            try:
                return await self.write(work, sync=sync)
            except AxiOwlError as error:
                if not error.code.startswith("storage_"):
                    raise
            await anyio.sleep(1)

    async def insist_on_each(self, work: Callable[[Transaction, list[str]], None], ids: list[str]) -> None:
        """As `insist`, a bounded number of messages to a transaction."""
        for start in range(0, len(ids), IDS_AT_ONCE):
            await self.insist(lambda txn: work(txn, ids[start : start + IDS_AT_ONCE]))  # noqa: B023

    def record(self, log: str, event: str, fields: Json) -> None:
        """Evidence that no one waits for."""
        result = self.write(lambda txn: txn.record(log, event, fields), sync=False)
        result.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def is_gone(self) -> bool:
        """The file was deleted or replaced, so what is written now would be lost."""
        try:
            return os.stat(self._database.path).st_ino != self._inode
        except FileNotFoundError:
            return True
        except OSError:
            return False

    async def run(self) -> None:
        jobs: list[_Job] = []
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                jobs, self._jobs = self._jobs, []
                await self._commit(jobs)
                jobs = []  # their results may be large
        finally:  # a caller that is shielded from cancellation would otherwise keep the broker from exiting
            self._closed = True
            for job in jobs + self._jobs:
                if not job.result.done():
                    job.result.set_exception(_stopping())

    async def _commit(self, jobs: list[_Job]) -> None:
        try:
            txn, results, _ = await self._transact(jobs)
        except Exception as error:
            if isinstance(error, AxiOwlError):
                self.fault = error
            if len(jobs) > 1:  # one job's fault, or a large one on a nearly full disk, must not fail the others
                for job in jobs:
                    await self._commit([job])
            elif not jobs[0].result.done():
                jobs[0].result.set_exception(error)
            return
        self.fault = None
        for job, result in zip(jobs, results, strict=True):
            if not job.result.done():
                (job.result.set_exception if isinstance(result, AxiOwlError) else job.result.set_result)(result)
        for listener in self.listeners:
            listener(txn)

    async def _transact(self, jobs: list[_Job]) -> _Done:
        database = self._database
        if self._tally_is_stale:
            await self._recount()
        try:
            if database.is_idle and len(jobs) <= placement.BRIEF_JOBS and all(job.brief for job in jobs):
                done = database.run_here(self._begin, jobs)
                if self._pace.may_commit_on_loop(done.txn):
                    database.run_here(self._finish, done)
                else:
                    await database.run(self._finish, done, head_start=placement.needs_head_start(done.txn))
            else:
                done = await database.run(lambda db: self._finish(db, self._begin(db, jobs)))
        except Exception:
            await self._recount()
            raise
        if self.is_gone:
            hint = "Try again: a new broker will start."
            raise AxiOwlError("storage_failed", f"{database.path} was deleted under the broker.", hint)
        return done

    async def _recount(self) -> None:
        self._tally_is_stale = True
        self.tally = await self._database.run(Tally, self._log_floors)
        self._tally_is_stale = False

    def _begin(self, db: sqlite3.Connection, jobs: list[_Job]) -> _Done:
        if (sync := any(job.sync for job in jobs)) != self._syncing:
            db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncing = sync
        txn, results = Transaction(db, self.tally, self._config.settings), []
        db.execute("BEGIN")
        try:
            if abs(step := (offset := clock.offset()) - self._clock_offset) > clock.SMALLEST_STEP:
                clock.follow(txn, step)
            for job in jobs:
                try:
                    results.append(job.work(txn))
                except AxiOwlError as error:
                    results.append(error)
            txn.save_evidence()
        except BaseException:
            db.rollback()
            raise
        return _Done(txn, results, offset)

    def _finish(self, db: sqlite3.Connection, done: _Done) -> _Done:
        began = time.perf_counter()
        try:
            db.commit()
        except BaseException:
            db.rollback()
            raise
        self._pace.note(done.txn, self._syncing, time.perf_counter() - began)
        self._clock_offset = done.clock_offset
        return done


def _stopping() -> AxiOwlError:
    return AxiOwlError("broker_unreachable", "The broker is stopping.", "Try again: a new broker will start.")


@contextlib.asynccontextmanager
async def open_outbox(path: str, config: Config, log_floors: dict[str, int]) -> AsyncIterator[Outbox]:
    """`log_floors` is the last seq in each log file, so that none is used twice even by a new database."""
    database = Database(path)
    await database
    try:
        yield Outbox(database, config, await database.run(Tally, log_floors), log_floors)
    finally:
        with anyio.CancelScope(shield=True), contextlib.suppress(sqlite3.Error):
            await database.close()
