"""Every command, tool and client method, from a small state root to a very large one. Medians, in milliseconds."""

import argparse
import itertools
import statistics
import threading
import time
from functools import partial

import axiowl
from bench.measure import Run, machine, print_table, seconds
from tests.rig.home import Home
from tests.rig.mcp_host import McpHost

SIZES = {"100 B": 100, "100 KB": 100_000, "1 MB": 1_000_000}
_numbers = itertools.count()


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


def cases(home, owl, host):
    """Name -> a function that prepares one call, untimed, and returns that call."""

    def sent(to="box", size=100, **options):
        return owl.send(to, "x" * size, **options).message_id

    def answered():
        owl.reply(question := sent(), "yes")
        return question

    def fresh():
        return f"new {next(_numbers)}"

    def made():
        return owl.create("mailbox", fresh()).display_name

    def held():
        owl.call("pause")
        return sent()

    def cli(*words, **options):
        return lambda: home.run(*words, **options)

    def tool(name, /, **arguments):
        return lambda: _succeeds(host.call(name, **arguments))

    def run_id():
        sent(run_id=(name := fresh()))
        return name

    table = {}
    for label, size in SIZES.items():
        body = "x" * size
        table |= {
            f"send, {label}": lambda b=body: cli("send", "--to", "box", "--stdin", stdin=b),
            f"status ID, {label}": lambda s=size: cli("status", sent(size=s)),
            f"trace ID, {label}": lambda s=size: cli("trace", sent(size=s)),
            f"inbox, {label}": lambda s=size: sent(size=s) and cli("inbox", "--as", "box"),
            f"Python send, {label}": lambda b=body: lambda: owl.send("box", b),
            f"Python inbox, {label}": lambda s=size: sent(size=s) and (lambda: owl.inbox("box")),
            f"MCP send_message, {label}": lambda b=body: tool("send_message", to="box", body=b),
            f"MCP read_inbox, {label}": lambda s=size: sent("host", s) and tool("read_inbox"),
        }
    return table | {
        "--help": lambda: cli("--help"),
        "send, unknown name": lambda: cli("send", "--to", "agent x", "--body", "x", status=3),
        "send --batch, 100 lines": lambda: cli("send", "--batch", "-", stdin='{"to":"box","body":"x"}\n' * 100),
        "reply": lambda: cli("reply", sent(), "--body", "x"),
        "ask": lambda: cli("ask", "--to", "box", "--body", "x", "--timeout", "0", status=5),
        "wait": lambda: cli("wait", answered()),
        "status": lambda: cli("status"),
        "trace --run": lambda: cli("trace", "--run", run_id()),
        "log": lambda: cli("log"),
        "top": lambda: cli("top"),
        "cancel": lambda: cli("cancel", sent()),
        "retry, refused": lambda: cli("retry", sent(), status=2),
        "release": lambda: cli("release", held()),
        "pause": lambda: cli("pause"),
        "resume": lambda: cli("resume"),
        "create": lambda: cli("create", "--provider", "mailbox", "--name", fresh()),
        "rename": lambda: cli("rename", made(), fresh()),
        "registry add-agent": lambda: cli(
            "registry", "add-agent", "--name", fresh(), "--provider", "mailbox", "--session-id", fresh()
        ),
        "registry alias": lambda: cli("registry", "alias", made(), fresh()),
        "registry disable": lambda: cli("registry", "disable", made()),
        "registry remove-agent": lambda: cli("registry", "remove-agent", made()),
        "list agents": lambda: cli("list", "agents"),
        "list nodes": lambda: cli("list", "nodes"),
        "list providers": lambda: cli("list", "providers"),
        "discover": lambda: cli("discover"),
        "config get": lambda: cli("config", "get"),
        "config set": lambda: cli("config", "set", "brake.hops", "30"),
        "setup --dry-run": lambda: cli("setup", "--dry-run", status=None),
        "doctor": lambda: cli("doctor", status=None),
        "Python send_many, 100": lambda: lambda: owl.send_many([{"to": "box", "body": "x"}] * 100),
        "Python status": lambda: partial(owl.status, sent()),
        "Python trace": lambda: partial(owl.call, "trace", message_id=sent()),
        "Python reply": lambda: partial(owl.reply, sent(), "x"),
        "Python ask": lambda: lambda: owl.ask("box", "x", timeout=0),
        "Python wait": lambda: partial(owl.wait, answered()),
        "Python agents": lambda: owl.agents,
        "Python create": lambda: made,
        "MCP ask": lambda: tool("ask", to=["box"], body="x", wait_seconds=0),
        "MCP get_send_status": lambda: tool("get_send_status", message_ids=[sent(sender="host")]),
        "MCP list_agents": lambda: tool("list_agents"),
        "MCP list_agents, query": lambda: tool("list_agents", query="agent 7"),
        "MCP create_agent": lambda: tool("create_agent", provider="mailbox", name=fresh(), body="x"),
        "MCP rename_agent": lambda: tool("rename_agent", to=made(), name=fresh()),
        "MCP whoami": lambda: tool("whoami"),
    }


def _succeeds(result):
    assert "error" not in result, result


def measure(home, owl, host):
    column = {}
    for name, prepare in cases(home, owl, host).items():
        times = []
        while len(times) < 3 or (sum(times) < 0.25 and len(times) < 40):
            times.append(seconds(prepare()))
            owl.call("resume")
            for mailbox in ("box", "host", "mailbox"):
                owl.inbox(mailbox)
        column[name] = 1000 * statistics.median(times)
    column["Python send during registry rewrites and scans, p99"] = sends_beside_rewrites(owl).p99
    return column


def sends_beside_rewrites(owl):
    def rewrite():
        for _ in range(5):
            owl.create("mailbox", f"new {next(_numbers)}")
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
        with Home() as home, axiowl.Client(home.root) as owl:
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
