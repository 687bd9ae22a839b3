"""What `bench.wide` times on one node. A case prepares one call, untimed, and returns that call."""

import itertools
from functools import partial

from tests.rig.mcp_host import McpHost

SIZES = {"100 B": 100, "100 KB": 100_000, "1 MB": 1_000_000}
_numbers = itertools.count()


def fresh():
    return f"new {next(_numbers)}"


def command(home, *words, **options):
    return partial(home.run, *words, **options)


def cases(home, owl, host):
    cli = partial(command, home)

    def sent(to="box", size=100, **options):
        return owl.send(to, "x" * size, **options).message_id

    def answered():
        owl.reply(question := sent(), "yes")
        return question

    def made():
        return owl.create("mailbox", fresh()).display_name

    def held():
        owl.call("pause")
        return sent()

    def disabled():
        owl.call("enable", target=(name := made()), enabled=False)
        return name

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
        "Tab completion": lambda: cli(env={"_AXIOWL_COMPLETE": "complete_bash", "COMP_WORDS": "axiowl send --to bo"}),
        "hook": lambda: cli("hook", "mailbox", "event", stdin="{}"),
        "mcp, start to end": lambda: lambda: McpHost(home).close(),
        "send, unknown name": lambda: cli("send", "--to", "agent x", "--body", "x", status=3),
        "send --batch, 100 lines": lambda: cli("send", "--batch", "-", stdin='{"to":"box","body":"x"}\n' * 100),
        "reply": lambda: cli("reply", sent(), "--body", "x"),
        "ask": lambda: cli("ask", "--to", "box", "--body", "x", "--timeout", "0", status=5),
        "wait": lambda: cli("wait", answered()),
        "inbox --peek": lambda: sent() and cli("inbox", "--as", "box", "--peek"),
        "inbox --purge": lambda: sent() and cli("inbox", "--as", "box", "--purge"),
        "status": lambda: cli("status"),
        "trace --run": lambda: cli("trace", "--run", run_id()),
        "log": lambda: cli("log"),
        "log --run": lambda: cli("log", "--run", run_id()),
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
        "registry enable": lambda: cli("registry", "enable", disabled()),
        "registry expose": lambda: cli("registry", "expose", made(), "--node", "elsewhere"),
        "registry remove-agent": lambda: cli("registry", "remove-agent", made()),
        "list agents": lambda: cli("list", "agents"),
        "list nodes": lambda: cli("list", "nodes"),
        "list providers": lambda: cli("list", "providers"),
        "discover": lambda: cli("discover"),
        "config get": lambda: cli("config", "get"),
        "config set": lambda: cli("config", "set", "brake.hops", "30"),
        "setup --dry-run": lambda: cli("setup", "--dry-run", status=None),
        "broker install --dry-run": lambda: cli("broker", "install", "--dry-run"),
        "broker uninstall": lambda: cli("broker", "uninstall"),
        "doctor": lambda: cli("doctor", status=None),
        "Python send_many, 100": lambda: lambda: owl.send_many([{"to": "box", "body": "x"}] * 100),
        "Python status": lambda: partial(owl.status, sent()),
        "Python trace": lambda: partial(owl.call, "trace", message_id=sent()),
        "Python reply": lambda: partial(owl.reply, sent(), "x"),
        "Python ask": lambda: lambda: owl.ask("box", "x", timeout=0),
        "Python wait": lambda: partial(owl.wait, answered()),
        "Python cancel": lambda: partial(owl.cancel, sent()),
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


def broker_cases(home):
    """Last, since the broker that they leave has yet to warm up."""

    start, stop = command(home, "broker", "start"), command(home, "broker", "stop")
    return {"broker stop": lambda: start() and stop, "broker start": lambda: stop() and start}
