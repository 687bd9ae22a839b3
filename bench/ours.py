"""AxiOwl through each interface, with default settings. A message counts only once its target has read it."""

import asyncio
import collections
import contextlib
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import time

import psutil

import axiowl
from bench.measure import Run, seconds
from bench.peers import closed_loop
from tests.rig.home import AXIOWL, Home
from tests.rig.mcp_host import McpHost


def _read_and_stamp(root, name, pipe):
    async def read():
        async with axiowl.AsyncClient(root) as owl:
            pipe.send(None)
            while True:
                for _ in await owl.inbox(name, wait=None):
                    pipe.send(time.perf_counter())

    asyncio.run(read())


class Ours:
    def __init__(self, home, names):
        home.run("broker", "start")  # with the throwaway home, which a client in this process would not give it
        self.home, self.owl = home, axiowl.Client(home.root)
        for name in names:
            self.owl.create("mailbox", name)
        McpHost(home).close()  # waits until the broker has loaded the SDK
        self.broker = psutil.Process(self.owl.call("status")["broker_pid"])

    def _check_read(self, names, body, count):
        expected = collections.Counter(itertools.islice(itertools.cycle(names), count))
        for name, number in expected.items():
            assert [mail.body for mail in self.owl.inbox(name)] == [body] * number
        self.owl.call("status")
        time.sleep(0.3)  # its evidence is written before the next contender starts

    async def sends(self, names, body, count, clients, in_flight):
        async with contextlib.AsyncExitStack() as stack:
            owls = [await stack.enter_async_context(axiowl.AsyncClient(self.home.root)) for _ in range(clients)]
            await asyncio.gather(*(owl.call("status") for owl in owls))
            senders = [lambda name, owl=owl: owl.send(name, body) for owl in owls] * in_flight
            run = await closed_loop(senders, names, count)
        self._check_read(names, body, count)
        return run

    def batch(self, names, body, count):
        """The whole process, start-up included."""
        path = self.home.path / "batch.jsonl"
        targets = itertools.islice(itertools.cycle(names), count)
        path.write_text("".join(json.dumps({"to": name, "body": body}) + "\n" for name in targets))
        run = Run.of(count, seconds(self.home.run, "send", "--batch", path))
        self._check_read(names, body, count)
        return run

    async def mcp_sends(self, names, body, count, sessions):
        async def session(number):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = await asyncio.create_subprocess_exec(*AXIOWL, "mcp", env=self.home.env, **pipes)
            ids = itertools.count()

            async def request(method, params):
                frame = {"jsonrpc": "2.0", "id": next(ids), "method": method, "params": params}
                process.stdin.write(json.dumps(frame).encode() + b"\n")
                assert not json.loads(await process.stdout.readline())["result"].get("isError")

            def call(tool, **arguments):
                return request(
                    "tools/call", {"name": tool, "arguments": arguments, "_meta": {"threadId": f"t{number}"}}
                )

            client = {"name": "bench", "version": "0"}
            await request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client})
            process.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
            await call("axiowl_whoami")
            return process, lambda name: call("axiowl_send_message", to=name, body=body)

        started = await asyncio.gather(*map(session, range(sessions)))
        run = await closed_loop([send for _, send in started], names, count)
        for process, _ in started:
            process.stdin.close()
            await process.wait()
        self._check_read(names, body, count)
        return run

    def to_waiting_reader(self, name, body, count):
        """From the start of the send until a reader in another process has the message."""
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        reader = context.Process(target=_read_and_stamp, args=(self.home.root, name, theirs), daemon=True)
        reader.start()
        ours.recv()
        latencies = []
        for _ in range(count):
            time.sleep(0.005)
            began = time.perf_counter()
            self.owl.send(name, body)
            latencies.append(ours.recv() - began)
        reader.kill()
        return Run.of(count, sum(latencies), latencies)

    def one_shot(self, name, body, count):
        """Milliseconds for a whole `axiowl send`, a whole hook and `python -c pass`, taken in turn."""
        commands = [[*AXIOWL, "send", "--to", name, "--body", body], [*AXIOWL, "hook", "mailbox", "event"]]
        commands.append([sys.executable, "-c", "pass"])
        options = {"env": self.home.env, "input": b"{}", "capture_output": True, "check": True}
        times = [[seconds(subprocess.run, command, **options) for command in commands] for _ in range(count)]
        self._check_read([name], body, count)
        return [1000 * statistics.median(column) for column in zip(*times, strict=True)]

    def mcp_start(self):
        """Milliseconds from starting `axiowl mcp` to its tool list, and its megabytes."""
        began = time.perf_counter()
        host = McpHost(self.home)
        host.request("tools/list", {})
        assert host.read()["result"]["tools"]
        took, size = time.perf_counter() - began, psutil.Process(host.process.pid).memory_info().rss
        host.close()
        return 1000 * took, size / 1e6

    def megabytes(self, sessions=0):
        hosts = [McpHost(self.home, meta={"threadId": f"t{number}"}) for number in range(sessions)]
        for host in hosts:
            host.call("whoami")
        size = self.broker.memory_info().rss / 1e6
        for host in hosts:
            host.close()
        return size


def first_send():
    with Home() as fresh:
        return 1000 * seconds(fresh.run, "send", "--to", "mailbox", "--body", "x")
