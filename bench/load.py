"""The broker under load. Each run checks that all its mail arrived, and prints what it cost.

python -m bench.load [crowd] [backlog] [flood] [level] [--messages 1000000] [--seconds 180]
"""

import argparse
import asyncio
import collections
import contextlib
import json
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen
from unittest import mock

import psutil

import axiowl
from bench.measure import Run, machine, print_table, seconds
from tests.rig.home import Home, has_ended, until
from tests.rig.mcp_host import McpHost
from tests.rig.puppet import Puppets

KB = "x" * 1000
_SCRIPT = """
import axiowl, sys
with axiowl.Client() as owl:
    owl.call("status")
    print(flush=True), sys.stdin.read()
    for number in range(100):
        owl.send("sink", f"{sys.argv[1]} {number} " + "x" * 1000)
"""


class Broker(psutil.Process):
    def __init__(self, owl):
        super().__init__(owl.call("status")["broker_pid"])

    @property
    def megabytes(self):
        return round(self.memory_info().rss / 1e6)

    @property
    def peak_megabytes(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)


def crowd(home, owl, options):
    """200 MCP sessions, each under its own identity, and 50 scripts, all sending at once."""
    hosts = [McpHost(home, meta={"puppet": f"session-{number}"}) for number in range(200)]
    scripts = [Popen([sys.executable, "-c", _SCRIPT, f"script-{n}"], stdin=PIPE, stdout=PIPE) for n in range(50)]
    for script in scripts:
        script.stdout.readline()

    def session(host):
        name = host.meta["puppet"]
        for number in range(25):
            assert host.call("send_message", to="sink", body=f"{name} {number} {KB}")["identity"] == "provider"

    began = time.perf_counter()
    for script in scripts:
        script.stdin.close()
    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(session, hosts))
    assert not any(script.wait() for script in scripts)
    took, broker, numbers = time.perf_counter() - began, Broker(owl), collections.defaultdict(list)
    figures = {"broker's memory, MB": broker.megabytes, "its descriptors": broker.num_fds()}
    for mail in owl.inbox("sink"):
        name, number, _ = mail.body.split()
        assert mail.from_session_id == (name if name.startswith("session") else "mailbox")
        numbers[name].append(int(number))
    assert collections.Counter(map(tuple, numbers.values())) == {(*range(25),): 200, (*range(100),): 50}
    return {"messages": 10_000, "a second": round(10_000 / took), **figures}


def backlog(home, owl, options):
    """Half waits in mailboxes and half for busy sessions, and then the broker is killed."""
    puppets = Puppets(home)
    names = [puppets.set(f"busy-{number}", mode="busy") for number in range(5)]
    names += [owl.create("mailbox", f"box-{number}").display_name for number in range(5)]
    for start in range(0, options.messages, 10_000):
        sends = ({"to": names[n % 10], "body": KB} for n in range(start, min(start + 10_000, options.messages)))
        assert not [result for result in owl.send_many(sends) if isinstance(result, Exception)]
    figures = {"waiting": owl.call("status")["counts"]["waiting"], "peak while filling, MB": Broker(owl).peak_megabytes}
    assert figures["waiting"] == options.messages
    restarts = []
    for _ in range(3):
        (old := Broker(owl)).kill()
        until(lambda: has_ended(old))
        restarts.append(f"{seconds(owl.send, 'sink', 'x'):.2f}")
    McpHost(home).close()
    assert len(owl.inbox("box-0", limit=5000)) == min(5000, options.messages // 10)
    puppets.set(names[0], mode="ok")
    until(lambda: len(puppets.handed(names[0])) > 20)
    figures |= {"from kill -9 to a receipt, s": ", ".join(restarts), "peak after, MB": Broker(owl).peak_megabytes}
    return figures | {"database, MB": round((home.root / "outbox.db").stat().st_size / 1e6)}


def _flood(how, size, stop):
    async def single(owl):
        while not stop.is_set():
            await owl.send("sink", "x" * size)

    async def batches(owl):
        while not stop.is_set():
            await owl.send_many([{"to": "sink", "body": "x" * size}] * 256)

    async def run():
        async with axiowl.AsyncClient() as owl:
            tasks = 64 if how == "batches" or size > 10_000 else 5000
            await asyncio.gather(*((batches if how == "batches" else single)(owl) for _ in range(tasks)))

    asyncio.run(run())


def flood(home, owl, options):
    """One client keeps thousands of sends open, while another sends one at a time."""
    home.run("config", "set", "backlog.messages", "10000000")
    home.run("config", "set", "backlog.bytes", "7000000000")
    McpHost(home).close()
    figures, context = {}, multiprocessing.get_context("spawn")

    def waiting():
        return owl.call("status")["counts"]["waiting"]

    for how, size in [("sends", 10), ("sends", 1000), ("batches", 10), ("sends", 1_000_000)]:
        before, stop, latencies = waiting(), context.Event(), []
        (flooder := context.Process(target=_flood, args=(how, size, stop))).start()
        until(lambda: waiting() > before + 100)  # noqa: B023
        began, before = time.perf_counter(), waiting()
        while time.perf_counter() - began < 8:
            latencies.append(seconds(owl.send, "mailbox", KB))
            time.sleep(0.005)
        run = Run.of(waiting() - before, time.perf_counter() - began, latencies)
        stop.set()
        flooder.join()
        assert flooder.exitcode == 0 and len(owl.inbox()) == len(latencies)
        figures[f"{how} of {size:,} bytes"] = f"{run.rate:,.0f}/s; the other's p50 {run.p50:.0f}, p99 {run.p99:.0f} ms"
    return figures | {"broker's peak, MB": Broker(owl).peak_megabytes}


def level(home, owl, options):
    """Mail flows and clients come and go, with retention and rotation set short enough to run."""
    (home.root / "config.toml").write_text("[retention]\nmessages = 10\nlog_bytes = 2_000_000\nlog_files = 3\n")
    session, stop = Puppets(home).set("session"), threading.Event()

    def mail():
        while not stop.wait(0.1):
            with axiowl.Client() as client:
                client.send_many([{"to": "sink", "body": KB}] * 100)
                assert len(client.inbox("sink")) == 100

    def others():
        while not stop.wait(0.2):
            with contextlib.closing(McpHost(home, "--as", "host")) as host:
                host.call("ask", to=[session], body=KB, wait_seconds=0.1)
            home.run("send", "--batch", "-", stdin=json.dumps({"to": "nobody", "body": KB}), status=3)

    def megabytes(pattern):
        total = 0
        for path in home.root.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return round(total / 1e6)

    figures, broker = {}, Broker(owl)
    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(mail), pool.submit(others)]
        for part in range(1, 7):
            time.sleep(options.seconds / 6)
            figures[f"at {options.seconds * part // 6} s"] = (
                f"{broker.megabytes} MB, {broker.num_fds()} descriptors, {broker.num_threads()} threads, "
                f"database {megabytes('outbox.db*')} MB, logs {megabytes('logs/*')} MB"
            )
        stop.set()
    assert not any(worker.result() for worker in workers)
    return figures


RUNS = {run.__name__: run for run in (crowd, backlog, flood, level)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--messages", type=int, default=1_000_000, help="of the backlog; each takes 2 KB of disk")
    parser.add_argument("--seconds", type=int, default=180, help="of the level run")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("This reads a process's peak memory as Linux gives it.")
    for name in options.runs or RUNS:
        with Home() as home:
            Puppets(home)
            with mock.patch.dict(os.environ, home.env, clear=True), axiowl.Client() as owl:
                print(f"\n{machine(home.path)}; load average {os.getloadavg()[0]:.1f}", flush=True)
                owl.create("mailbox", "sink")
                print_table([name, RUNS[name].__doc__], RUNS[name](home, owl, options).items())


if __name__ == "__main__":
    main()
