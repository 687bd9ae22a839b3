"""A fleet's rate at 2, 10 and 25 nodes, with what each part spends on a message.

    python -m bench.fleet [--nodes 2 10 25] [--rounds 3]

Every broker and a three-server cluster (the shipped config, with TLS) share this machine, so the rate is that of its
cores. The CPU and memory columns are what carries over to a fleet. Each node sends to all the others in turn, and a
message counts once its origin has recorded that it is on the far node's disk.
"""

import argparse
import asyncio
import contextlib
import statistics
import time

import psutil

import axiowl
from bench.measure import machine, print_table
from bench.relay import BODY, checked, pipelined
from tests.rig import soak
from tests.rig.home import Home
from tests.rig.nats import Cluster

SINGLES = 400


def cpu(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def one_round(homes, owls, brokers, servers, messages):
    """Rate, local rate, and microseconds of CPU a message: brokers and servers in a flood, then one at a time."""
    nodes = list(homes)
    each = messages // len(nodes) // (len(nodes) - 1) * (len(nodes) - 1)
    first, total = homes[nodes[0]], each * len(nodes)
    local = await checked(await pipelined(owls[nodes[0]], ["mailbox"], messages), first, messages, first)

    before, began = (cpu(brokers), cpu(servers)), time.perf_counter()
    await asyncio.gather(*(pipelined(owls[n], [f"mailbox@{to}" for to in nodes if to != n], each) for n in nodes))
    rate = total / (time.perf_counter() - began)
    for home in homes.values():
        assert [mail.body for mail in soak.drain(home, "mailbox", each)] == [BODY] * each
    await checked(rate, first, 0, *homes.values())
    flood = (cpu(brokers) - before[0]) / total, (cpu(servers) - before[1]) / total

    # With each message in a packet of its own, as in a large fleet.
    before, latencies = cpu(servers), []
    for number in range(SINGLES):
        origin, target = nodes[number % len(nodes)], nodes[(number + 1) % len(nodes)]
        began = time.perf_counter()
        await owls[origin].send(f"mailbox@{target}", BODY, strict=True)
        latencies.append(time.perf_counter() - began)
        assert len(await owls[target].inbox()) == 1
    await checked(rate, first, 0, *homes.values())
    single = (cpu(servers) - before) / SINGLES
    return rate, rate / local, *(1e6 * spent for spent in (*flood, single)), 1000 * statistics.median(latencies)


async def measure(size, rounds, messages):
    nodes = [f"n{number}" for number in range(size)]
    async with contextlib.AsyncExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(await asyncio.to_thread(Cluster, nodes)))
        homes = {node: stack.enter_context(Home()) for node in nodes}
        owls = {node: await stack.enter_async_context(axiowl.AsyncClient(homes[node].root)) for node in nodes}
        for node, home in homes.items():
            home.run("registry", "expose", "mailbox")
            cluster.join(home, node)
        for owl in owls.values():
            while len(await owl.agents()) < size:
                await asyncio.sleep(0.2)
        brokers = [psutil.Process((await owl.call("status"))["broker_pid"]) for owl in owls.values()]
        servers = [psutil.Process(server.pid) for server in cluster.servers.values()]
        results = [await one_round(homes, owls, brokers, servers, messages) for _ in range(rounds)]
        rate, ratio, *spent, latency = map(statistics.median, zip(*results, strict=True))
        before = cpu(servers)
        await asyncio.sleep(10)
        idle = (cpu(servers) - before) * 10
        memory = [statistics.median(each.memory_info().rss for each in group) / 1e6 for group in (brokers, servers)]
    return (
        size,
        f"{rate:,.0f}",
        f"{ratio:.2f}x",
        f"{latency:.1f}",
        *(f"{n:,.0f}" for n in (*spent, *memory)),
        f"{idle:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 10, 25])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--messages", type=int, default=12_000)
    options = parser.parse_args()
    with Home() as home:
        print(machine(home.path))
    headings = ["Nodes", "per s", "of local", "One send, ms", "Brokers, µs", "Servers, µs", "Servers, µs unbatched"]
    rows = (asyncio.run(measure(size, options.rounds, options.messages)) for size in options.nodes)
    print_table([*headings, "Broker, MB", "Server, MB", "Servers idle, % of a core"], rows)


if __name__ == "__main__":
    main()
