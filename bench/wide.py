"""Every command, tool and client method, from a small state root to a very large one. Medians, in milliseconds.

It needs OpenSSH's server and `nats-server`.
"""

import argparse
import os
import statistics
import threading
import time
from unittest import mock

import axiowl
from bench import wide_local, wide_remote
from bench.measure import Run, machine, print_table, seconds
from tests.rig.home import Home
from tests.rig.mcp_host import McpHost


def grow_registry(home, owl, agents):
    have = owl.call("status")["counts"]["agents"]
    with (home.root / "registry" / "agents.tsv").open("a") as file:
        file.writelines(f"agent {n}\t\tmailbox\tsession-{n}\n" for n in range(have, agents))
    owl.call("status")
    time.sleep(4 + agents / 20_000)  # until it is mirrored


def grow_history(owl, messages):
    for _ in range(messages // 20_000):
        owl.send_many({"to": "archive", "body": "x" * 100} for _ in range(20_000))
        assert len(owl.inbox("archive")) == 20_000


def timed(owl, cases):
    medians = {}
    for name, prepare in cases.items():
        times = []
        while len(times) < 3 or (sum(times) < 0.25 and len(times) < 40):
            times.append(seconds(prepare()))
            owl.call("resume")
            for mailbox in ("box", "host", "mailbox"):
                owl.inbox(mailbox)
        medians[name] = 1000 * statistics.median(times)
    return medians


def measure(home, owl, host):
    host.call("whoami")  # waits until the broker has loaded all that it will
    column = timed(owl, wide_local.cases(home, owl, host))
    column["Python send during registry rewrites and scans, p99"] = sends_beside_rewrites(owl).p99
    with wide_remote.ssh_cases(home, owl) as cases:
        column |= timed(owl, cases)
    with wide_remote.fleet_cases(home) as cases:
        column |= timed(owl, cases)
    home.run("config", "set", "remote.enabled", "false")
    return column | timed(owl, wide_local.broker_cases(home))


def sends_beside_rewrites(owl):
    def rewrite():
        for _ in range(5):
            owl.create("mailbox", wide_local.fresh())
            owl.call("discover")

    (thread := threading.Thread(target=rewrite)).start()
    latencies = []
    while thread.is_alive():
        latencies.append(seconds(owl.send, "archive", "x"))
    owl.inbox("archive")
    return Run.of(len(latencies), sum(latencies), latencies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=1_000_000)
    history, columns = parser.parse_args().history, {}
    for messages, steps in ((0, (10, 1000, 100_000)), (history, (10, 100_000))):
        with Home() as home, mock.patch.dict(os.environ, home.env, clear=True), axiowl.Client() as owl:
            host = McpHost(home, "--as", "host")
            owl.create("mailbox", "box"), owl.create("mailbox", "archive")
            grow_history(owl, messages)
            for agents in steps:
                grow_registry(home, owl, agents)
                columns[f"{agents:,} agents, {messages:,} messages"] = measure(home, owl, host)
            hardware = machine(home.path)
    names = next(iter(columns.values()))
    rows = [[name, *(f"{c[name]:.{2 if c[name] < 10 else 0}f}" for c in columns.values())] for name in names]
    print_table(["Call", *columns], rows)
    print(f"\n{hardware}.")


if __name__ == "__main__":
    main()
