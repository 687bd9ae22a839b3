"""trace, log and top. What draws them is imported when one runs, since every broker loads this module."""

from enum import StrEnum
from typing import Annotated

import typer

from axiowl.cli.options import AsJson, agent_names, app, shell_of, usage
from axiowl.client.calls import seconds
from axiowl.model import Json, State
from axiowl.wire.frames import encode

_TAIL_LINES = 50
_STATES = (*State, "refused", "enrolled", "pending")


class Log(StrEnum):
    DELIVERY = "delivery"
    EVENTS = "events"
    CREATES = "create-lifecycle"


@app.command()
async def trace(
    context: typer.Context,
    message_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A message id, from its receipt.")] = None,
    run: Annotated[str | None, typer.Option("--run", metavar="R", help="Every message with this run id.")] = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Draw it as a Mermaid sequence diagram.")] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many of a run.")] = 10_000,
    as_json: AsJson = False,
) -> None:
    """Show each stage of a message and its reply, and what to do if it is stuck."""
    from axiowl.cli import timeline

    shell = shell_of(context, as_json)
    if (message_id is None) == (run is None):
        raise usage("trace takes one message or one run.", "Give either ID or --run R.")
    if mermaid and as_json:
        raise usage("--mermaid and --json are two formats.", "Give one of them.")
    messages: list[Json] = []
    if run is None:
        messages = await shell.owl.call("trace", message_id=message_id)
    else:
        shell.stay_here()  # drawing a long run would hold up the broker
        after = 0
        while after is not None and len(messages) <= limit:
            page = await shell.owl.call("trace_run", run_id=run, after=after)
            messages, after = messages + page["messages"], page["next"]
        if len(messages) > limit:
            del messages[limit:]
            shell.warn(f"The run goes on past these {limit:,} messages. --limit shows more.")
    if as_json:
        shell.report(messages, str)
    else:
        shell.say(timeline.mermaid(messages) if mermaid else timeline.plain(messages))


@app.command()
async def log(
    context: typer.Context,
    which: Annotated[Log, typer.Option("--log", help="Which log to read.")] = Log.DELIVERY,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only lines to or from this agent.", autocompletion=agent_names)
    ] = None,
    run: Annotated[str | None, typer.Option("--run", metavar="R", help="Only lines with this run id.")] = None,
    state: Annotated[
        list[str] | None,
        typer.Option("--state", help="Only this state, or refused. Repeatable.", autocompletion=lambda: _STATES),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="From 10m ago, or from an ISO time.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Up to 10m ago, or up to an ISO time.")] = None,
    lines: Annotated[
        int | None,
        typer.Option("--lines", "-n", min=0, metavar="N", help=f"The last N. Default: {_TAIL_LINES}; all for --since."),
    ] = None,
    after: Annotated[
        int | None, typer.Option(min=0, metavar="SEQ", help="Resume: all lines past this seq. 0 is all that is kept.")
    ] = None,
    bodies: Annotated[bool, typer.Option("--bodies", help="Add each message's text, from the outbox.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing lines as they come.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the evidence, oldest first. Each line starts with its seq, from which --after resumes."""
    from axiowl.cli.log import print_log
    from axiowl.evidence.search import Search, parse_moment

    shell = shell_of(context, as_json)
    states = frozenset(each.strip().lower() for each in state or ())
    if unknown := states.difference(_STATES):
        raise usage(f"{min(unknown)[:40]!r} is not a state.", f"The states are {', '.join(_STATES)}.")
    if after is not None and lines is not None:
        raise usage("--after shows every line past its seq.", "Give it with no --lines.")
    if follow and until is not None:
        raise usage("--follow has no end.", "Give it with no --until.")
    if run == "" or (agent is not None and not agent.strip()):
        raise usage("--agent or --run is empty.", "Give a value, or leave it out.")
    encode(run)  # which refuses what is not Unicode
    start, end = (None if text is None else parse_moment(text) for text in (since, until))
    if start and end and start > end:
        raise usage("--since is later than --until.", "A duration counts back from now: --since 2h --until 1h.")
    if lines is None and after is None and since is None:
        lines = _TAIL_LINES
    search = Search(run_id=run, states=states, since=start, until=end)
    await print_log(shell, which, search, agent, lines, after, bodies=bodies, follow=follow)


@app.command()
async def top(
    context: typer.Context,
    interval: Annotated[str, typer.Option(metavar="TIME", help="The least time between refreshes.")] = "1s",
    rows: Annotated[int, typer.Option(min=1, max=500, metavar="N", help="Rows in each list of a snapshot.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Watch agents, lanes, stuck mail and traffic; q quits. Prints one snapshot unless it is on a terminal."""
    from axiowl.cli.top import show_top

    await show_top(shell_of(context, as_json), seconds(interval) or 0, rows)
