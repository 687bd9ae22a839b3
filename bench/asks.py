"""Asking: a fan-out to 1,000 workers, a round trip between two clients, and what 100 open waits cost."""

import asyncio
import multiprocessing
import statistics
import time

import psutil

import axiowl
from bench.measure import machine, print_table, seconds
from tests.rig.home import Home
from tests.rig.mcp_host import McpHost


def workers(root, names, ready):
    async def work(owl, name):
        while True:
            for question in await owl.inbox(name, wait=None):
                await owl.reply(question, "done")

    async def serve():
        async with axiowl.AsyncClient(root) as owl:
            await asyncio.gather(*(owl.create("mailbox", name) for name in names))
            ready.set()
            await asyncio.gather(*(work(owl, name) for name in names))

    asyncio.run(serve())


def ask(owl, names):
    assert all(answer.reply for answer in owl.ask(names, "x" * 1024, timeout=60))


async def idle_share(home, owl):
    broker = psutil.Process(owl.call("status")["broker_pid"])
    async with axiowl.AsyncClient(home.root) as waiter:
        waits = [asyncio.ensure_future(waiter.ask("mailbox", "anyone?", timeout=25)) for _ in range(100)]
        await asyncio.sleep(4)
        before = sum(broker.cpu_times()[:2])
        await asyncio.sleep(20)
        used = sum(broker.cpu_times()[:2]) - before
        await asyncio.gather(*waits)
    return used / 20


def main():
    names, context = [f"worker{number}" for number in range(1000)], multiprocessing.get_context("spawn")
    with Home() as home, axiowl.Client(home.root) as owl:
        McpHost(home).close()  # starts the broker, and waits until it has loaded all that it will
        process = context.Process(target=workers, args=(home.root, names, ready := context.Event()), daemon=True)
        process.start()
        ready.wait()
        time.sleep(1)
        fan_out = statistics.median(seconds(ask, owl, names) for _ in range(5))
        round_trip = statistics.median(seconds(ask, owl, names[:1]) for _ in range(1000))
        process.kill()
        rows = [
            ["An ask to 1,000 mailbox workers", f"{fan_out:.2f} s", "3 s"],
            ["Ask and reply between two processes, median", f"{round_trip * 1000:.2f} ms", "5 ms"],
            ["An idle broker with 100 open waits", f"{asyncio.run(idle_share(home, owl)):.2%} of a core", "1%"],
        ]
        print_table(["Work", "AxiOwl", "Limit"], rows)
        print(f"\n{machine(home.path)}.")


if __name__ == "__main__":
    main()
