"""node, fleet, list nodes and relay-session."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from axiowl.cli.agents import listing
from axiowl.cli.options import AsJson, app, group, shell_of
from axiowl.cli.shell import Shell
from axiowl.errors import NOT_DELIVERED
from axiowl.model import Json
from axiowl.wire.frames import error_from

node = group("node", "Other machines: reach them over SSH, or join a fleet.")
fleet = group("fleet", "For a fleet's administrator: its keys, server files and streams.")

NodeId = Annotated[str, typer.Option("--id", help="The node's name, as in name@node.")]
HostKey = Annotated[str | None, typer.Option(metavar="SHA256:...", help="Trust this host key alone, not known_hosts.")]
Servers = Annotated[str, typer.Argument(metavar="URL", help="nats://HOST:4222, or several with commas between.")]
Creds = Annotated[str | None, typer.Option(metavar="FILE", help="A NATS credentials file.")]
Nkey = Annotated[str | None, typer.Option(metavar="FILE", help="A file that holds an nkey seed.")]
Authority = Annotated[str | None, typer.Option("--ca", metavar="FILE", help="Who signed the server's certificate.")]
NoTls = Annotated[bool, typer.Option("--no-tls", help="Allow a server on another machine that has no TLS.")]


@node.command()
async def add(
    context: typer.Context,
    node_id: NodeId,
    host: Annotated[str | None, typer.Option(help="A host or ssh alias. Without one, the node must dial in.")] = None,
    ssh_user: Annotated[str | None, typer.Option(help="Default: as ssh would choose.")] = None,
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="A private key. Default: as ssh would choose.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="Default: as ssh would choose.")] = None,
    command: Annotated[
        str | None, typer.Option(metavar="CMD", help="How to run AxiOwl there. Default: axiowl.")
    ] = None,
    host_key: HostKey = None,
    as_json: AsJson = False,
) -> None:
    """Add a node, or change what is given of one."""
    shell = shell_of(context, as_json)
    route = {"host": host, "ssh_user": ssh_user, "key_path": _absolute(key), "port": port, "command": command}
    row = await shell.owl.call("add_node", node=node_id, host_key=host_key, ssh_agent=_agent(), **route)
    shell.report([row], lambda _: f"Added node {row['node_id']}. `axiowl node verify --id {row['node_id']}` tries it.")


@node.command()
async def verify(context: typer.Context, node_id: NodeId, host_key: HostKey = None, as_json: AsJson = False) -> int:
    """Connect to a node, and show each step."""
    shell = shell_of(context, as_json)
    report = await _verify(shell, node_id, None)
    offered = report.get("error", {}).get("fingerprint")
    if offered and not host_key and not as_json and sys.stdin.isatty():
        shell.warn(report["error"]["message"])
        host_key = offered if typer.confirm("Is that the key of that machine?", err=True) else None
    if host_key:
        report = await _verify(shell, report["node_id"], host_key)
    shell.report([report], _steps)
    if report["ok"]:
        return 0
    error = error_from(report["error"])
    if not as_json:
        shell.fail(error)
    return error.exit_status if error.code == "remote_disabled" else NOT_DELIVERED


@node.command()
async def remove(context: typer.Context, node_id: NodeId, as_json: AsJson = False) -> None:
    """Forget a node and its agents. Mail that waits for it fails."""
    shell = shell_of(context, as_json)
    shell.report([await shell.owl.call("remove_node", node=node_id)], lambda done: f"Removed node {done['node_id']}.")


@node.command()
async def join(
    context: typer.Context,
    url: Servers,
    node_id: Annotated[str, typer.Option("--id", help="This node's name in the fleet.")],
    creds: Creds = None,
    nkey: Nkey = None,
    ca: Authority = None,
    no_tls: NoTls = False,
    as_json: AsJson = False,
) -> None:
    """Join a fleet on a NATS server with JetStream."""
    shell = shell_of(context, as_json)
    paths = {"creds": _absolute(creds), "nkey": _absolute(nkey), "ca": _absolute(ca)}
    joined = await shell.owl.call("join_fleet", node=node_id, url=url, no_tls=no_tls, **paths)
    next_step = "`axiowl registry expose NAME` lets them address an agent here."
    shell.report([joined], lambda _: f"Joined as {joined['node_id']}. Other nodes: {joined['nodes']}. {next_step}")


@node.command()
async def leave(context: typer.Context, as_json: AsJson = False) -> None:
    """Leave the fleet, and forget its nodes. Mail that waits for them fails."""
    shell = shell_of(context, as_json)
    shell.report([await shell.owl.call("leave_fleet")], lambda left: f"Left the fleet. {left['problem'] or ''}".strip())


@listing.command("nodes")
async def list_nodes(context: typer.Context, as_json: AsJson = False) -> None:
    """The other nodes, and whether each is linked now."""
    shell = shell_of(context, as_json)
    columns = {
        "NODE": lambda row: row["node_id"],
        "CARRIER": lambda row: row["carrier"],
        "HOST": lambda row: "@".join(filter(None, (row["ssh_user"], row["host"]))),
        "LINK": lambda row: row["link"],
        "VERIFIED": lambda row: row["last_verified_at"],
        "PROBLEM": lambda row: row["reason"],
    }
    shell.table(await shell.owl.call("nodes"), columns)


@fleet.command()
def keys(
    context: typer.Context,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the keys are kept.")],
    nodes: Annotated[list[str] | None, typer.Argument(metavar="NODE...", help="Nodes that need a key.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key for each node, and the server config that lets each key act only as its node."""
    from axiowl.relay import server_config

    written = [{"path": str(path)} for path in server_config.write(Path(folder).absolute(), nodes or [])]
    shell_of(context, as_json).report(written, lambda each: f"Wrote {each['path']}")


@fleet.command()
async def init(
    context: typer.Context,
    url: Servers,
    creds: Creds = None,
    nkey: Nkey = None,
    ca: Authority = None,
    no_tls: NoTls = False,
    replicas: Annotated[int | None, typer.Option(min=1, max=5, help="Default: 3 on a cluster, else 1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make the fleet's stream and bucket, with the administrator's key."""
    from axiowl.relay import membership

    shell = shell_of(context, as_json)
    bus = membership.import_carrier().Bus(membership.checked("admin", url, creds, nkey, ca, no_tls))
    async with bus.open([]):
        await bus.create_streams(replicas)
    shell.report([{"stream": membership.STREAM, "bucket": membership.BUCKET}], lambda _: "The fleet is ready to join.")


@app.command("relay-session")
def relay_session(
    peer: Annotated[str | None, typer.Option(metavar="NODE", help="The caller's name, whatever it says.")] = None,
) -> int:
    """Serve another node on standard input and output. Its broker runs this over SSH."""
    from axiowl.client import relay_pipe

    return relay_pipe.run(peer)


async def _verify(shell: Shell, node_id: str, host_key: str | None) -> Json:
    if host_key:
        await shell.owl.call("add_node", node=node_id, host_key=host_key)
    report: Json = await shell.owl.call("verify_node", node=node_id, ssh_agent=_agent())
    return report


def _steps(report: Json) -> str:
    lines = [
        f"{'ok' if step['ok'] else 'FAILED':8}{step['step']:16}{step['detail']}".rstrip() for step in report["steps"]
    ]
    return "\n".join(lines + [f"Node {report['node_id']} verified in {report['seconds']:.2f} s."] * report["ok"])


def _agent() -> str | None:
    return os.environ.get("SSH_AUTH_SOCK")


def _absolute(path: str | None) -> str | None:
    return path and os.path.abspath(os.path.expanduser(path))
