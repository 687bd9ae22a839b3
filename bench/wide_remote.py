"""What `bench.wide` times between nodes. The large state root dials a small one, through OpenSSH and through NATS."""

import contextlib
import json
from functools import partial

from bench.wide_local import SIZES, command, fresh
from tests.rig.home import Home
from tests.rig.mcp_host import McpHost
from tests.rig.nats import Cluster
from tests.rig.sshd import Sshd, link


@contextlib.contextmanager
def ssh_cases(home, owl):
    cli = partial(command, home)

    def sent(size=100):
        return owl.send("mailbox@front", "x" * size, strict=True).message_id

    def added():
        home.run("node", "add", "--id", node := fresh().replace(" ", "-"))
        return node

    hello = json.dumps({"type": "hello", "protocol": 1, "node": "caller", "store": "caller"}) + "\n"
    with Home() as front, contextlib.closing(Sshd(front)) as sshd:
        link(home, sshd)
        McpHost(front).close()  # waits until that broker has loaded all that it will
        yield {
            **{f"Python send over SSH, {label}": lambda s=size: partial(sent, s) for label, size in SIZES.items()},
            "trace ID, remote": lambda: cli("trace", sent()),
            "discover @node": lambda: cli("discover", "@front"),
            "node verify": lambda: cli("node", "verify", "--id", "front"),
            "node add": lambda: added,
            "node remove": lambda: cli("node", "remove", "--id", added()),
            "relay-session": lambda: cli("relay-session", stdin=hello),
        }
        home.run("node", "remove", "--id", "front")


@contextlib.contextmanager
def fleet_cases(home):
    cli = partial(command, home)
    with contextlib.closing(Cluster(["laptop"])) as cluster:
        join, leave = cli("node", "join", *cluster.flags("laptop")), cli("node", "leave", status=None)
        admin = cluster.urls, "--nkey", cluster.folder / "admin.seed", "--ca", cluster.ca
        yield {
            "fleet keys": lambda: cli("fleet", "keys", home.path / fresh(), "one", "two"),
            "fleet init": lambda: cli("fleet", "init", *admin),
            "node join": lambda: leave() and join,
            "node leave": lambda: join() and leave,
        }
