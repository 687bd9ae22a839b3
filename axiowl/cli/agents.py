"""create, rename, list, discover and registry."""

from operator import itemgetter
from typing import Annotated, Any

import typer

from axiowl.cli import render
from axiowl.cli.options import AsJson, Body, BodyFile, From, Stdin, Target, app, group, read_body, shell_of
from axiowl.errors import NOT_DELIVERED
from axiowl.model import Json

listing = group("list", "Show agents, nodes or providers.")
registry = group("registry", "Edit registry/agents.tsv.")
Node = Annotated[str | None, typer.Option("--node", help="The node.")]


@app.command()
async def create(
    context: typer.Context,
    provider: Annotated[str, typer.Option(help="As `list providers` names it; mailbox makes a mailbox.")],
    name: Annotated[str, typer.Option(help="Its name. name@node creates it on that node.")],
    body: Body = None,
    stdin: Stdin = False,
    body_file: BodyFile = None,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="Its folder. Default: this one.")] = None,
    sender: From = None,
    as_json: AsJson = False,
) -> int:
    """Start a session or make a mailbox, and send it a first message."""
    shell = shell_of(context, as_json)
    made = await shell.owl.create(provider, name, read_body(shell, body, stdin, body_file), cwd=cwd, sender=sender)
    shell.report([made], _created)
    return 0 if made.state == "enrolled" else NOT_DELIVERED


@app.command()
async def rename(
    context: typer.Context, target: Target, name: Annotated[str, typer.Argument(metavar="NEW")], as_json: AsJson = False
) -> None:
    """Rename a session at its provider, or a mailbox."""
    await _edit(context, as_json, "Renamed to", "rename", target=target, name=name)


@app.command()
async def discover(
    context: typer.Context,
    provider: Annotated[str | None, typer.Argument(help="One provider, or @node. Default: all local ones.")] = None,
    as_json: AsJson = False,
) -> int:
    """Look for sessions and enroll them."""
    shell = shell_of(context, as_json)
    reports = await shell.owl.call("discover", provider=provider)
    columns = {"PROVIDER": lambda r: ", ".join(r["providers"]), "SESSIONS": lambda r: r["sessions"]}
    shell.table(reports, columns | {"OPEN": lambda r: r["open"], "PROBLEM": lambda r: r["error"] or ""})
    return NOT_DELIVERED if provider and any(report["error"] for report in reports) else 0


@listing.command("agents")
async def list_agents(
    context: typer.Context,
    everything: Annotated[bool, typer.Option("--all", help="Disabled and unsendable rows too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Who can be messaged, and what a message would do now."""
    shell = shell_of(context, as_json)
    rows = [row.as_dict() for row in await shell.owl.agents(all=everything)]
    columns = {
        "NAME": lambda row: render.address(row["display_name"], row["node_id"]),
        "PROVIDER": lambda row: row["provider"],
        "REACH": lambda row: "disabled" if not row["enabled"] else row["reach"] if row["sendable"] else "unsendable",
        "SESSION": lambda row: row["provider_session_id"],
        "ALIASES": lambda row: ",".join(row["aliases"]),
        "FOLDER": lambda row: "  ".join(filter(None, (row["folder"], row["last_error"]))),
    }
    shell.table(rows, columns)
    for problem in (await shell.owl.call("status"))["problems"]:
        shell.warn(f"Problem: {problem}")


@listing.command("providers")
async def list_providers(context: typer.Context, as_json: AsJson = False) -> None:
    """The support matrix. `supported` is proved on the real program; `experimental` only against a fake."""
    from axiowl.providers.edges import matrix

    rows = matrix()
    columns = [name for name in rows[0] if name != "methods"]
    shell_of(context, as_json).table(rows, {name.upper(): itemgetter(name) for name in columns})


@registry.command("add-agent")
async def add_agent(
    context: typer.Context,
    name: Annotated[str, typer.Option(help="Its display name.")],
    provider: Annotated[str, typer.Option(help="As `list providers` names it.")],
    session_id: Annotated[str, typer.Option(help="The provider's id for the session.")],
    alias: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Another name for it. Repeatable.")] = None,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Add a row by hand, or rename the row that this session has."""
    fields = {"name": name, "provider": provider, "session_id": session_id, "aliases": alias or [], "node": node}
    await _edit(context, as_json, "Added", "add_agent", **fields)


@registry.command("remove-agent")
async def remove_agent(context: typer.Context, target: Target, as_json: AsJson = False) -> None:
    """Remove a row. Its waiting mail fails. Discovery finds a session again: `disable` keeps it out."""
    await _edit(context, as_json, "Removed", "remove_agent", target=target)


@registry.command()
async def enable(context: typer.Context, target: Target, as_json: AsJson = False) -> None:
    """Let a disabled agent send and receive again."""
    await _edit(context, as_json, "Enabled", "enable", target=target, enabled=True)


@registry.command()
async def disable(context: typer.Context, target: Target, as_json: AsJson = False) -> None:
    """Take an agent out of lookup. Mail that is already queued waits."""
    await _edit(context, as_json, "Disabled", "enable", target=target, enabled=False)


@registry.command()
async def alias(
    context: typer.Context,
    target: Target,
    name: Annotated[str, typer.Argument(metavar="ALIAS")],
    as_json: AsJson = False,
) -> None:
    """Give an agent another name, which no retitling changes."""
    await _edit(context, as_json, "Added an alias for", "alias", target=target, name=name)


@registry.command()
async def expose(
    context: typer.Context,
    target: Target,
    node: Annotated[str | None, typer.Option("--node", help="Only to this node. Default: to all.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the exposure back.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let other nodes address an agent that has not written to them."""
    await _edit(
        context, as_json, "Hid" if remove else "Exposed", "expose", target=target, node=node, exposed=not remove
    )


async def _edit(context: typer.Context, as_json: bool, did: str, op: str, /, **arguments: Any) -> None:
    shell = shell_of(context, as_json)
    shell.report(
        [await shell.owl.call(op, **arguments)],
        lambda row: f"{did} {render.address(row['display_name'], row['node_id'])} ({row['provider_session_id']}).",
    )


def _created(made: Json) -> str:
    labels = {"State": "state", "Name": "display_name", "Provider": "provider", "Session ID": "provider_session_id"}
    return render.pairs(
        {label: made[name] for label, name in (labels | {"Message ID": "message_id", "Reason": "reason"}).items()}
    )
