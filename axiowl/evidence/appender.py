"""The one writer of the logs. Evidence commits with its change and is copied here after: it can lag, never lead.

It leaves the database only once it is synced to its log, so a crash at any point repeats and loses nothing.
"""

import asyncio
import os

import aiofiles
import anyio

from axiowl.errors import AxiOwlError
from axiowl.evidence.logfile import LogFile, seq_of
from axiowl.host import files
from axiowl.host.config import Config
from axiowl.host.paths import StateRoot
from axiowl.outbox import ledgers
from axiowl.outbox.commit import Outbox
from axiowl.outbox.lines import DELIVERY, LOGS
from axiowl.outbox.transaction import Transaction

_LEAD_SECONDS = 0.003
"""The receipt, and a reader that waits for this mail, have the database first."""
_BATCH_SECONDS = 0.025
_SYNC_SECONDS = 0.25
_FRESH_BYTES = 4 * 2**20


def mend_logs(root: StateRoot) -> dict[str, int]:
    """The last seq in each log."""
    return {log: LogFile(root.log(log)).mend() for log in LOGS}


class Appender:
    def __init__(self, root: StateRoot, config: Config, outbox: Outbox, written: dict[str, int]) -> None:
        self.files = {log: LogFile(root.log(log)) for log in LOGS}
        self.written = dict(written)
        self.fault: AxiOwlError | None = None
        self._root, self._config, self._outbox = root, config, outbox
        self._committed = dict(outbox.tally.log_seq)
        self._fresh: dict[str, bytearray] = {}
        """Each log's latest lines, with no gap. While the log keeps up, nothing is read back from the database."""
        self._unsynced = {DELIVERY}  # as a killed broker leaves it; mail is not pruned until its lines are synced
        self._work, self._grown = asyncio.Event(), asyncio.Event()
        self._lock = asyncio.Lock()
        self._thread = anyio.CapacityLimiter(1)  # hung providers may have taken all of the shared ones
        outbox.listeners.append(self._on_commit)

    async def run(self) -> None:
        sync_at = 0.0
        self._work.set()
        while True:
            with anyio.move_on_after(_SYNC_SECONDS if self._unsynced else None):
                await self._work.wait()
            await anyio.sleep(_LEAD_SECONDS)
            self._work.clear()
            sync = anyio.current_time() >= sync_at
            await self.flush(sync=sync)
            if sync:
                sync_at = anyio.current_time() + _SYNC_SECONDS
            if self.fault:
                self._work.set()
            await anyio.sleep(1 if self.fault else _BATCH_SECONDS)

    async def flush(self, *, sync: bool = False) -> None:
        """Write all that is committed. A failure is kept in `fault`, and the lines wait in the database."""
        async with self._lock:
            with anyio.CancelScope(shield=True):
                try:
                    if self.fault and not self._outbox.is_gone:
                        self._root.create()
                        mended = await anyio.to_thread.run_sync(mend_logs, self._root, limiter=self._thread)
                        self.written = {log: max(seq, self.written[log]) for log, seq in mended.items()}
                    for log, goal in list(self._committed.items()):
                        while self.written[log] < goal:
                            await self._append(log, goal)
                    if sync and self._unsynced:
                        await self._sync()
                    self.fault = None
                except OSError as error:
                    self.fault = files.cannot_write(self._root.join("logs"), error)
                except AxiOwlError as error:
                    self.fault = error

    async def grown(self) -> None:
        """Wait until more lines have been written."""
        await self._grown.wait()

    def _on_commit(self, txn: Transaction) -> None:
        for log, lines in txn.lines.items():
            fresh = self._fresh.get(log)
            if fresh and len(fresh) < _FRESH_BYTES and seq_of(lines) == self._committed[log] + 1:
                fresh += lines
            else:
                self._fresh[log] = lines
            self._committed[log] = txn.tally.log_seq[log]
            self._work.set()

    async def _append(self, log: str, goal: int) -> None:
        lines, last = self._fresh.pop(log, bytearray()), self._committed[log]
        if not 0 < seq_of(lines) <= self.written[log] + 1:
            lines, last = await self._outbox.read(ledgers.evidence_after, log, self.written[log])
        if not lines:  # synced once, to a log that has since been deleted
            self.written[log] = goal
            return
        if seq_of(lines) <= self.written[log]:
            lines = bytearray().join(line + b"\n" for line in lines.split(b"\n") if seq_of(line) > self.written[log])
        async with aiofiles.open(self.files[log].path, "ab") as file:
            await file.write(lines)
        self.written[log] = last
        self._unsynced.add(log)
        self._grown.set()
        self._grown = asyncio.Event()

    async def _sync(self) -> None:
        synced = {log: self.written[log] for log in self._unsynced}
        for log, last in synced.items():
            await anyio.to_thread.run_sync(self._sync_and_rotate, self.files[log], last, limiter=self._thread)
        await self._outbox.write(lambda txn: ledgers.forget_evidence(txn, synced), sync=False)
        self._unsynced.clear()

    def _sync_and_rotate(self, log: LogFile, last: int) -> None:
        settings = self._config.settings
        with open(log.path, "ab") as file:
            os.fsync(file.fileno())
            size = file.tell()
        if size >= settings.retention_log_bytes:
            files.rename(str(log.path), str(log.rotated_name(last)))
            log.path.touch()
            for _, old in log.rotated()[: -settings.retention_log_files]:
                old.unlink()
