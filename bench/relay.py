"""The SSH relay against local sends and against `ssh host axiowl send`, and a soak in which things keep dying.

    python -m bench.relay [--rounds 5] [--soak]

Both nodes and a real OpenSSH server share this machine. A remote message counts once its origin has recorded that it
is on the far node's disk.
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import subprocess
import time

import axiowl
from bench.measure import machine, print_table
from tests.rig import soak
from tests.rig.home import Home
from tests.rig.sshd import Sshd, link

BODY = "x" * 1000
IN_FLIGHT = 64


async def pipelined(owl, targets, count):
    """Messages a second, until each target's last has arrived."""
    left, last = itertools.islice(itertools.cycle(targets), count), {}

    async def sender():
        for target in left:
            last[target] = (await owl.send(target, BODY)).message_id

    began = time.perf_counter()
    await asyncio.gather(*(sender() for _ in range(IN_FLIGHT)))
    arrived = await owl.call("arrival", ids=list(last.values()), timeout=600.0)
    assert {status["state"] for status in arrived} == {"accepted_by_provider"}
    return count / (time.perf_counter() - began)


async def one_at_a_time(owl, target, count):
    began = time.perf_counter()
    for _ in range(count):
        await owl.send(target, BODY, strict=True)
    return count / (time.perf_counter() - began)


def by_ssh(sshd, home, count):
    command = sshd.ssh("axiowl", "send", "--to", "mailbox", "--stdin")
    began = time.perf_counter()
    for _ in range(count):
        subprocess.run(command, input=BODY.encode(), env=home.env, capture_output=True, check=True)
    return count / (time.perf_counter() - began)


async def checked(rate, reader, count, *homes):
    """A rate counts only if all was there to be read. The next run starts with nothing left to do."""
    assert [mail.body for mail in soak.drain(reader, "mailbox", count)] == [BODY] * count
    for home in homes:
        async with axiowl.AsyncClient(home.root) as owl:
            while (await owl.call("status"))["counts"]["waiting"]:
                await asyncio.sleep(0.05)
    await asyncio.sleep(0.5)
    return rate


async def speeds(laptop, front, sshd, rounds, count):
    results = []
    async with axiowl.AsyncClient(laptop.root) as owl:
        for _ in range(rounds + 1):
            results.append(
                (
                    await checked(await pipelined(owl, ["mailbox"], count), laptop, count, laptop),
                    await checked(await pipelined(owl, ["mailbox@front"], count), front, count, laptop),
                    await checked(by_ssh(sshd, laptop, 10), front, 10, front),
                    await checked(await one_at_a_time(owl, "mailbox@front", 300), front, 300, laptop),
                )
            )
    local, relayed, plain, single = zip(*results[1:], strict=True)  # the first round warms up

    def row(case, ours, other, theirs, target):
        ratios = [mine / base for mine, base in zip(ours, theirs, strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        return case, f"{statistics.median(ours):,.0f}", other, f"{statistics.median(theirs):,.1f}", spread, target

    print_table(
        ["Relay, 1 KB bodies", "per s", "Against", "per s", "Ratio", "Target"],
        [
            row(f"{IN_FLIGHT} in flight", relayed, "local sends", local, "0.25x"),
            row("one at a time", single, "`ssh host axiowl send`", plain, "20x"),
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--soak", action="store_true", help="kill either broker 30 times, and cut the link 15 times")
    options = parser.parse_args()
    with Home() as laptop, Home() as front, contextlib.closing(Sshd(front)) as sshd:
        print(machine(laptop.path))
        link(laptop, sshd)
        if options.soak:
            began = time.perf_counter()
            soak.soak(
                laptop, front, "front", options.messages, [soak.killer(laptop), soak.killer(front), sshd.cut] * 15
            )
            outcome = "none lost, none doubled, order kept"
            print(f"{options.messages:,} messages, 30 kills, 15 cuts: {outcome} ({time.perf_counter() - began:.0f} s)")
        else:
            asyncio.run(speeds(laptop, front, sshd, options.rounds, options.messages))


if __name__ == "__main__":
    main()
