"""Any order of sends, handoffs, reads, controls, registry edits, failed commits and restarts keeps the promises."""

import asyncio
import collections
import json
import os
import sqlite3
import tempfile
import time
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from axiowl.errors import AxiOwlError
from axiowl.host.config import Config
from axiowl.model import DEAD, LOCAL, Agent, Sighting, new_id
from axiowl.outbox import clock, controls, intake, lanes, ledgers, reading, unread, upkeep
from axiowl.outbox.commit import Outbox
from axiowl.outbox.database import Database
from axiowl.outbox.message import Hold, Phase, select
from axiowl.outbox.tally import Tally
from axiowl.pipeline.build_body import Builder
from axiowl.pipeline.handoff import Handoffs
from axiowl.pipeline.send import Send, Sender
from axiowl.providers.base import Outcome, Verdict
from axiowl.registry.agents import OPERATOR, Registry
from axiowl.registry.enrollment import enrolled

AGENTS = [OPERATOR, *(Agent(name, (), "codex_cli", name) for name in ("one", "two"))]
CONFIG = "backlog.messages = 6\nbrake.hops = 1\ndelivery.max_drops = 1\nretention.messages = 5000\n"
agents, picks = st.sampled_from(AGENTS), st.integers(0, 99)
titles = st.text("#=-' \"\t\né,x", max_size=4)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.runner = tempfile.TemporaryDirectory(), asyncio.Runner()
        self.run, self.path = self.runner.run, Path(self.folder.name)
        (self.path / "config.toml").write_text(CONFIG)
        self.config = Config(str(self.path / "config.toml"))
        self.elapsed = self.stepped = 0
        true_time = time.time
        self.patches = [
            mock.patch("time.time", lambda: true_time() + self.elapsed + self.stepped),
            mock.patch.object(clock, "offset", lambda: self.stepped),
            mock.patch.object(unread, "MOST_UNFILED", 2),
        ]
        for patch in self.patches:
            patch.start()
        self.sent, self.keys, self.states, self.ended = {}, {}, {}, {}
        self.in_hand = collections.Counter()
        """By id: times that it was handed over or lent, less those proved undone or overruled by the operator."""
        self.loans = set()
        self.committed = self.logged = b""
        self.run(self.open())
        self.run(self.registry.edit(lambda patch: [patch.put(row) for row in AGENTS]))

    async def open(self):
        self.database = await Database(str(self.path / "outbox.db"))
        self.outbox = Outbox(self.database, self.config, await self.database.run(Tally, {}), {})
        self.outbox.listeners.append(self.hear)
        self.committing = asyncio.create_task(self.outbox.run())
        self.registry = Registry(str(self.path / "agents.tsv"), str)
        await self.registry.refresh()
        self.handoffs = Handoffs(self.outbox, self.registry, None, None)

    def hear(self, txn):
        self.committed += txn.lines.get("delivery", b"")

    async def close(self):
        self.committing.cancel()
        await self.database.close()

    def teardown(self):
        self.run(self.close())
        self.runner.close()
        self.folder.cleanup()
        for patch in self.patches:
            patch.stop()

    def write(self, work, beside_a_failure=False, brief=False):
        def fail(txn):
            raise sqlite3.OperationalError("disk I/O error")

        async def commit():
            jobs = [self.outbox.write(each, sync=False, brief=brief) for each in (work, *[fail] * beside_a_failure)]
            return (await asyncio.gather(*jobs, return_exceptions=True))[0]

        result = self.run(commit())
        assert not isinstance(result, Exception) or result.code == "wrong_state", result
        return result

    def stored(self, where="true"):
        return self.run(self.outbox.read(lambda db: list(select(db, where))))

    def one(self, pick, where="true"):
        return found[pick % len(found)] if (found := self.stored(where)) else None

    @rule(
        sender=agents,
        to=st.lists(agents, min_size=1, max_size=3),
        key=st.sampled_from(["", "", "k"]),
        expires=st.sampled_from([None, 500]),
        failure=st.booleans(),
        brief=st.booleans(),
    )
    def send(self, sender, to, key, expires, failure, brief, receipt_for=""):
        addresses = [f"{target.display_name}{'!' * n}" for n, target in enumerate(to)]
        send = Send(None, None, [new_id() for _ in to], addresses, "x", key=key, expires=expires)
        send.sender, send.targets, send.receipt_for = Sender(sender, "provider", "host"), to, receipt_for
        offered = Builder(self.config, self.registry).build(send)
        (receipts,) = self.write(lambda txn: intake.accept(txn, [offered]), failure, brief)
        if isinstance(receipts, AxiOwlError):
            assert receipts.code == "queue_full"
            return
        ids = [receipt["message_id"] for receipt in receipts]
        if key and (first := self.keys.setdefault((sender, *addresses), ids)) != ids:
            assert not {*first} <= {message.id for message in self.stored()}, "a key sent twice"
            self.keys[sender, *addresses] = ids
        for message_id in ids:
            self.sent.setdefault(message_id, (self.elapsed, expires or 86_400))

    @rule(pick=picks)
    def reply(self, pick):
        if asked := self.one(pick, "sender_lane != ''"):
            by_lane = {self.registry.key(agent): agent for agent in AGENTS}
            self.send(by_lane[asked.lane], [by_lane[asked.sender_lane]], "", None, False, True, asked.id)

    @rule(agent=st.sampled_from(AGENTS[1:]), verdict=st.sampled_from([*Verdict, None]))
    def step_a_lane(self, agent, verdict):
        if not (head := self.run(self.outbox.read(lanes.head, self.registry.key(agent), ()))):
            return
        if queued := head.phase == Phase.QUEUED:
            if head.hold in (Hold.BRAKE, Hold.PAUSE):
                return
            if not (head := self.write(lambda txn: lanes.begin(txn, head, "edge", "method", "mark"))):
                return
            self.in_hand[head.id] += 1
        self.settle(head, verdict, confirming=not queued)

    @rule(pick=picks, verdict=st.sampled_from(list(Verdict)))
    def confirm_a_doubt(self, pick, verdict):
        if message := self.one(pick, "phase = 'doubt' AND mark != ''"):
            self.settle(message, verdict, confirming=True)

    def settle(self, message, verdict, confirming):
        if verdict:  # else the edge never answered
            self.run(self.handoffs.settle(message, Outcome(verdict, "so it said"), confirming=confirming))
            self.in_hand[message.id] -= verdict in (Verdict.NOT_SENT, Verdict.HELD)

    @rule(agent=agents, limit=st.integers(1, 3))
    def read(self, agent, limit):
        shelf = reading.Shelf(self.registry.key(agent), agent is OPERATOR, lambda mail: True, limit)
        self.borrow([mail["message_id"] for mail in self.write(lambda txn: reading.read(txn, shelf, True)).mail])

    @rule(pick=picks)
    def wait(self, pick):
        if asked := self.one(pick, "reply_id != ''"):
            self.borrow(self.write(lambda txn: reading.gather(txn, [asked.id], None, 99)).lent)

    def borrow(self, ids):
        assert self.loans.isdisjoint(ids), "two readers share a message"
        self.loans.update(ids)
        for message in self.stored():
            self.in_hand[message.id] += message.id in ids and message.state != "uncertain"

    @precondition(lambda self: self.loans)
    @rule(written=st.booleans())
    def end_the_loans(self, written):
        ids, self.loans = self.loans, set()
        self.write(lambda txn: (reading.mark_seen if written else reading.give_back)(txn, ids))
        for message in self.stored():
            self.in_hand[message.id] -= message.id in ids and not written and message.state != "uncertain"

    @rule(pick=picks, control=st.sampled_from([controls.cancel, controls.retry, controls.release]))
    def control(self, pick, control):
        if message := self.one(pick):
            done = not isinstance(self.write(lambda txn: control(txn, message.id)), AxiOwlError)
            if done and control is controls.retry:
                self.in_hand[message.id] -= 1

    @rule(control=st.sampled_from([controls.pause, controls.resume, controls.resume]))
    def pause_or_resume(self, control):
        self.write(control)

    @rule(seconds=st.sampled_from([300, 3000]), step=st.sampled_from([0, 0, 10**7, -(10**7)]))
    def time_passes(self, seconds, step):
        self.elapsed, self.stepped = self.elapsed + seconds, self.stepped + step
        self.write(upkeep.expire)
        self.write(lambda txn: upkeep.prune(txn, 0))

    def unlogged(self):
        return self.run(self.outbox.read(ledgers.evidence_after, "delivery", 0))

    @rule()
    def log_the_evidence(self):
        lines, last = self.unlogged()
        if lines:
            self.logged += lines
            self.write(lambda txn: ledgers.forget_evidence(txn, {"delivery": last}))

    @rule()
    def restart(self):
        self.run(self.close())
        self.run(self.open())
        lent = self.run(self.outbox.read(reading.lent_on, list(self.outbox.tally.lanes)))
        self.write(lambda txn: reading.take_up_loans(txn, lent))
        for message in self.stored():
            self.in_hand[message.id] -= message.id in lent and message.is_for_mailbox
        self.loans = set()

    @rule(session=st.sampled_from("ab"), title=titles, alias=titles.filter(str.isalpha), remove=st.booleans())
    def edit_the_registry(self, session, title, alias, remove):
        def change(patch):
            if remove:
                return patch.remove(lane)
            row = enrolled(patch.get(lane), Sighting("codex_cli", session, title), LOCAL, "discovery")
            return patch.put(row._replace(aliases=(alias,)))

        lane, path = self.registry.lane("codex_cli", session), self.path / "agents.tsv"
        with path.open("a") as file:  # a person saved just before
            file.write(f"typed\t\tmailbox\t{(typed := new_id())}\n")
        os.utime(path, (0, 0))
        self.run(self.registry.edit(change))
        self.run((again := Registry(str(path), str)).refresh())
        assert again.rows == self.registry.rows and again.matches(typed) and not again.problems
        assert all(row in self.registry.matches(row.display_name) for row in again.rows.values())
        assert vars(again.directory) == vars(self.registry.directory)

    @invariant()
    def nothing_is_lost_doubled_or_stuck(self):
        stored = {message.id: message for message in self.stored()}
        for message_id in self.sent.keys() - stored.keys():
            assert self.elapsed - self.ended[message_id] >= 5000, "pruned early"
        assert max(self.in_hand.values(), default=0) <= 1, "handed over twice"
        for message in stored.values():
            was, self.states[message.id] = self.states.get(message.id), message.state
            assert was == message.state or (was not in (*DEAD, "replied") and (was != "seen" or message.reply_id))
            assert (message.phase == Phase.DONE) == (message.state in (*DEAD, "replied", "seen"))
            assert (message.phase == Phase.LENT) <= (message.id in self.loans)
            if message.phase == Phase.DONE:
                self.ended.setdefault(message.id, self.elapsed)
            if message.phase == Phase.QUEUED:
                assert message.hold or not message.is_for_mailbox
                assert message.hold != Hold.PAUSE or self.outbox.tally.paused
            if message.state == "expired" and message.id in self.sent:
                sent_at, lifetime = self.sent[message.id]
                assert self.elapsed - sent_at >= lifetime, "expired early"

    @invariant()
    def the_counts_and_the_evidence_agree_with_the_tables(self):
        fresh, tally = self.run(self.outbox.read(Tally, {})), self.outbox.tally
        for name in ("lanes", "total_messages", "total_bytes", "held", "uncertain", "paused", "log_seq"):
            assert getattr(tally, name) == getattr(fresh, name), name
        operator = self.registry.key(OPERATOR)
        for filed in (tally.filed, fresh.filed):
            waiting = self.run(self.outbox.read(lambda db: list(unread.messages(db, filed, operator))))  # noqa: B023
            assert waiting == self.stored("+phase = 'inbox' ORDER BY seq")
        assert self.logged + self.unlogged()[0] == self.committed
        lines = list(map(json.loads, self.committed.splitlines()))
        assert [line["seq"] for line in lines] == list(range(1, len(lines) + 1))
        for message in self.stored():
            trail = [lines[int(seq) - 1] for seq in message.trail.split()]
            assert {line["message_id"] for line in trail} == {message.id} and len({*message.trail.split()}) == len(
                trail
            )
            assert [line["state"] for line in trail if "state" in line][-1] == message.state


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=int(os.environ.get("MACHINE_EXAMPLES", 40)),
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
