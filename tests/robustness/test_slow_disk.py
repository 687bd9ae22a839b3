"""A disk that is slow to sync never has the loop wait for it."""

import asyncio
import itertools
import threading
from unittest import mock

import pytest

from axiowl.host.config import Config
from axiowl.model import new_id
from axiowl.outbox import commit, intake
from axiowl.pipeline.build_body import Builder
from axiowl.pipeline.send import Send, Sender
from axiowl.registry.agents import OPERATOR, Registry


@pytest.mark.parametrize(("sync_seconds", "on_loop"), [(0.0001, [False, True, True]), (0.03, [False] * 3)])
def test_a_lone_sender_commits_on_the_loop_only_while_syncs_are_quick(tmp_path, sync_seconds, on_loop):
    config, commits = Config(str(tmp_path / "config.toml")), []
    builder = Builder(config, Registry(str(tmp_path / "agents.tsv"), str))
    ticks, finish = itertools.count(), commit.Outbox._finish

    def timed_finish(outbox, db, done):
        if done.txn.added:
            commits.append(threading.current_thread() is threading.main_thread())
        with mock.patch("time.perf_counter", lambda: next(ticks) * (sync_seconds if done.txn.added else 0)):
            return finish(outbox, db, done)

    async def send_three():
        async with commit.open_outbox(str(tmp_path / "outbox.db"), config, {}) as outbox:
            committing = asyncio.create_task(outbox.run())
            for _ in range(3):
                send = Send(None, None, [new_id()], ["mailbox"], "x", targets=[OPERATOR])
                send.sender = Sender.claimed(OPERATOR, "default")
                await outbox.write(lambda txn, send=send: intake.accept(txn, [builder.build(send)]), brief=True)
                await outbox.write(lambda txn: txn.record("events", "unsynced, and so quick", {}), sync=False)
            committing.cancel()

    with mock.patch.object(commit.Outbox, "_finish", timed_finish):
        asyncio.run(send_three())
    assert commits == on_loop
