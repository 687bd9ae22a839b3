"""Kill the broker at random moments under load from every interface, then account for every message.

python -m bench.soak [--kills 500] [--seed 1]
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import re
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil

import axiowl
from axiowl.evidence.logfile import LogFile
from axiowl.outbox.lines import LOGS
from bench.measure import machine, print_table
from tests.rig.home import Home, has_ended, until
from tests.rig.mcp_host import McpHost
from tests.rig.puppet import Puppets

TASKS = 16
SESSIONS = {"slow-1": "slow", "slow-2": "slow", "slow-3": "slow", "opaque": "opaque", "reader": "slow"}
"""`reader` also reads its inbox over MCP while mail is pushed to it."""
_CONFIG = "[retention]\nlog_bytes = 300_000\nlog_files = 100_000\n[brake]\ntotal_hops = 1_000_000\n"
_BODY = re.compile(r"<(\S+) (\d+)>")
_PATIENCE = 120


class Load:
    """Each sender numbers its bodies, and has one send open at a time unless it is the batch."""

    def __init__(self, home, seed):
        self.home, self._seed = home, seed
        self.receipts = {}
        """Body -> (target, message id)."""
        self.read = collections.defaultdict(list)
        """Target -> mail, as its reader got it."""
        self.progress = collections.Counter()
        self.senders_stop, self.readers_stop = threading.Event(), threading.Event()
        self.senders = [self.tasks, self.thread, self.command, self.batch, self.mcp, self.ask]
        self.readers = [self.follow, self.session_inbox, self.answer]

    def _plan(self, sender, share_to_sessions):
        """(target, body, pause), until told to stop. Sessions get little, since a lane takes one at a time."""
        dice = random.Random(f"{self._seed} {sender}")
        for number in itertools.takewhile(lambda _: not self.senders_stop.is_set(), itertools.count()):
            target = dice.choice(list(SESSIONS)) if dice.random() < share_to_sessions else "sink"
            yield target, f"<{sender} {number}>" + "." * dice.choice((0, 0, 0, 1000, 3000)), dice.uniform(0, 0.03)

    def _note(self, interface, target, body, receipt):
        self.receipts[_BODY.match(body)[0]] = target, receipt["message_id"]
        self.progress[interface] += 1

    def _send_with(self, interface, send, share_to_sessions=0.1):
        for target, body, pause in self._plan(interface, share_to_sessions):
            self._note(interface, target, body, send(target, body))
            time.sleep(pause)

    def tasks(self):
        async def one(owl, name):
            for target, body, pause in self._plan(name, 0.02):
                self._note("tasks", target, body, await owl.send(target, body))
                await asyncio.sleep(pause)

        async def together():
            async with axiowl.AsyncClient() as owl:
                await asyncio.gather(*(one(owl, f"task-{number}") for number in range(TASKS)))

        asyncio.run(together())

    def thread(self):
        with axiowl.Client() as owl:
            self._send_with("thread", lambda target, body: owl.send(target, body, key=body[:40]))

    def command(self):
        self._send_with("command", lambda target, body: {"message_id": self.home.send(target, body)}, 0.3)

    def batch(self):
        with self.home.start("send", "--batch", "-", "--json") as process:
            plan = self._plan("batch", 0.02)
            while some := list(itertools.islice(plan, 10)):
                lines = (json.dumps({"to": target, "body": body}) + "\n" for target, body, _ in some)
                process.stdin.write("".join(lines).encode())
                process.stdin.flush()
                for target, body, pause in some:
                    self._note("batch", target, body, json.loads(process.stdout.readline()))
                    time.sleep(pause)
        assert process.returncode == 0

    def mcp(self):
        with contextlib.closing(McpHost(self.home, meta={"puppet": "writer"})) as host:
            self._send_with("mcp", lambda target, body: _call(host, "send_message", to=target, body=body))

    def ask(self):
        with axiowl.Client() as owl:
            for _, body, pause in self._plan("ask", 0):
                (answer,) = owl.ask("answerer", body, sender="asker", timeout=5 * _PATIENCE)
                assert answer.reply.body == f"about {body}", answer
                self._note("ask", "answerer", body, answer)
                time.sleep(pause)

    def answer(self):
        with axiowl.Client() as owl:
            while not self.readers_stop.is_set():
                for mail in owl.inbox("answerer", wait=0.5):
                    self.read["answerer"].append(mail)
                    owl.reply(mail, f"about {mail.body}")

    def follow(self):
        with self.home.start("inbox", "--as", "sink", "--follow", "--json") as process:
            for mail in map(json.loads, process.stdout):
                if mail["body"] == "end":
                    process.terminate()
                    return
                self.read["sink"].append(mail | {"text": "", "body": mail["body"].rstrip(".")})
            raise AssertionError(process.stderr.read())

    def session_inbox(self):
        with contextlib.closing(McpHost(self.home, meta={"puppet": "reader"})) as host:
            while not self.readers_stop.wait(0.05):
                self.read["reader"] += _call(host, "read_inbox")["messages"]
                self.progress["session_inbox"] += 1


def _call(host, tool, **arguments):
    number, answer = host.begin(tool, **arguments), host.read()
    assert answer["id"] == number and "result" in answer and not answer["result"].get("isError"), answer
    return answer["result"]["structuredContent"]


def soak(home, puppets, kills, seed):
    """Raises AssertionError at a broken promise. Returns what happened, in figures."""
    for session, mode in (SESSIONS | {"writer": "ok"}).items():
        puppets.set(session, mode=mode)
    home.root.mkdir(mode=0o700)
    (home.root / "config.toml").write_text(_CONFIG)
    load, pool = Load(home, seed), ThreadPoolExecutor(16)
    with axiowl.Client() as owl:
        for name in ("sink", "asker", "answerer"):
            owl.create("mailbox", name)
        owl.agents()
        senders, readers = ([pool.submit(work) for work in group] for group in (load.senders, load.readers))
        try:
            _kill_at_random(load, [*senders, *readers], kills, random.Random(seed))
            load.senders_stop.set()
            for sender in senders:
                sender.result(_PATIENCE)
            until(lambda: not _waiting_for_readers(owl), 10 * _PATIENCE, lambda: owl.call("status"))
            owl.send("sink", "end")
        finally:
            load.senders_stop.set()
            load.readers_stop.set()
            pool.shutdown(wait=False)
        for reader in readers:
            reader.result(_PATIENCE)
        figures = _check_mail(load, puppets, owl)
    home.run("broker", "stop")
    return {"kills": kills, **figures, "evidence lines": _check_files(home, load)}


def _kill_at_random(load, workers, kills, dice):
    def wait_for(interfaces):
        before = load.progress.copy()

        def all_moved():
            for worker in workers:
                assert not worker.done(), worker.result()
            return all(load.progress[name] > before[name] + 1 for name in interfaces)

        until(all_moved, _PATIENCE, lambda: (before, load.progress))

    everyone = [work.__name__ for work in load.senders] + ["session_inbox"]
    for number in range(kills):
        brokers = until(lambda: _brokers(load.home), _PATIENCE)
        if number % 4 == 0:  # MCP is served last, so it needs a broker that is left alone for a while
            wait_for(everyone)
        elif dice.random() < 0.7:  # else while it starts and recovers
            wait_for(["thread"])
        time.sleep(dice.uniform(0, 0.4))
        for broker in (brokers := until(lambda: _brokers(load.home), _PATIENCE)):
            with contextlib.suppress(psutil.NoSuchProcess):
                broker.kill()
        until(lambda: all(map(has_ended, brokers)))  # noqa: B023
    wait_for(everyone)


def _brokers(home):
    def is_broker(process):
        with contextlib.suppress(psutil.Error):
            return "axiowl.broker" in process.cmdline()

    return list(filter(is_broker, home.processes()))


def _waiting_for_readers(owl):
    """The operator gets notices, and the asker a second answer to a question that was redelivered."""
    owl.inbox()
    owl.inbox("asker")
    return owl.call("status")["counts"]["waiting"]


def _check_mail(load, puppets, owl):
    arrivals = collections.defaultdict(list)
    for session in SESSIONS:
        bodies = [_BODY.search(text) for text in puppets.texts(session)]
        _check_order(session, bodies)
        for body in bodies:
            arrivals[body[0]].append((session, "pushed"))
    for target, mail in load.read.items():
        _check_order(target, [_BODY.match(each["body"]) for each in mail if not each["redelivered"]])
        for each in mail:
            body = _BODY.match(each["body"])[0]
            assert load.receipts[body] == (target, each["message_id"]), f"{body} was stored twice"
            arrivals[body].append((target, "read again" if each["redelivered"] else "read"))
    assert arrivals.keys() <= load.receipts.keys()
    states, bodies = collections.Counter(), iter(load.receipts)
    while some := list(itertools.islice(bodies, 2000)):
        for body, status in zip(some, owl.call("statuses", ids=[load.receipts[b][1] for b in some]), strict=True):
            target, came = load.receipts[body][0], arrivals[body]
            assert all(where == target for where, _ in came), (body, came)
            # Only a reader may get a message again, and then it is told so.
            assert len(came) < 2 or (came[0][1] != "pushed" and {how for _, how in came[1:]} == {"read again"}), came
            if status["state"] == "uncertain":
                assert target in ("opaque", "reader"), status
            else:
                assert status["state"] in ("seen", "replied") and came, (body, status, came)
            states[status["state"]] += 1
    again = sum(len(came) > 1 for came in arrivals.values())
    sent = {f"sent by {name}": count for name, count in sorted(load.progress.items()) if name != "session_inbox"}
    pushed = sum(len(puppets.texts(session)) for session in SESSIONS)
    return {"receipts": len(load.receipts), **sent, "pushed to sessions": pushed, **states, "read again, marked": again}


def _check_order(target, bodies):
    last = {}
    for body in bodies:
        assert int(body[2]) > last.get(body[1], -1), f"{body[0]} reached {target} twice or out of order"
        last[body[1]] = int(body[2])


def _check_files(home, load):
    accepted, total = collections.Counter(), 0
    for name in LOGS:
        log, seq = LogFile(str(home.root / "logs" / f"{name}.jsonl")), 0
        for path in [*(path for _, path in log.rotated()), log.path]:
            *lines, torn = path.read_bytes().split(b"\n")
            assert not torn, path
            for line in map(json.loads, lines):
                seq += 1
                assert line["seq"] == seq, f"{path} has a gap or a repeat at {seq}"
                if line["event"] == "accepted_by_axiowl":
                    accepted[line["message_id"]] += 1
        total += seq
    assert all(accepted[message_id] == 1 for _, message_id in load.receipts.values())
    with contextlib.closing(sqlite3.connect(home.root / "outbox.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert not (faults := (home.root / "logs" / "broker.log").read_text()), faults
    assert not [*home.root.glob("r*/.axiowl-*")]
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1, help="fixes the choices, though not the machine's timing")
    options = parser.parse_args()
    with Home() as home:
        puppets, began = Puppets(home), time.monotonic()
        with mock.patch.dict(os.environ, home.env, clear=True):
            print(machine(home.path), flush=True)
            try:
                figures = soak(home, puppets, options.kills, options.seed)
            finally:
                print((home.root / "logs" / "broker.log").read_text(), end="", flush=True)
    print_table(["Figure", "Count"], [(name, f"{count:,}") for name, count in figures.items()])
    print(f"\nNone lost, none doubled, no gap in the logs, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
