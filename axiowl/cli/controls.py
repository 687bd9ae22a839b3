"""status, and the operator's controls over sent mail."""

from typing import Annotated

import typer

from axiowl.cli import render
from axiowl.cli.options import AsJson, MessageId, app, shell_of, usage
from axiowl.model import Json


@app.command()
async def status(
    context: typer.Context,
    message_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A message id.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a message's state; or, with no id, the broker's."""
    shell = shell_of(context, as_json)
    if message_id is None:
        shell.report([await shell.owl.call("status")], _broker)
    else:
        shell.report([await shell.owl.status(message_id)], render.status)


@app.command()
async def cancel(context: typer.Context, message_id: MessageId, as_json: AsJson = False) -> None:
    """Withdraw a message that has not been handed over or read."""
    shell = shell_of(context, as_json)
    shell.report([await shell.owl.cancel(message_id)], render.status)


@app.command()
async def retry(context: typer.Context, message_id: MessageId, as_json: AsJson = False) -> None:
    """Send an uncertain message again. It may then arrive twice."""
    shell = shell_of(context, as_json)
    shell.report([await shell.owl.call("retry", message_id=message_id)], render.status)


@app.command()
async def release(
    context: typer.Context,
    message_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A held message.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every message that AxiOwl holds.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let held mail go on, and reset the loop depth of its sessions."""
    shell = shell_of(context, as_json)
    if everything == (message_id is not None):
        raise usage("Name one message, or give --all.", "`axiowl top` shows what is held.")
    if everything:
        shell.report([await shell.owl.call("release_all")], lambda done: f"Released {done['released']}.")
    else:
        shell.report([await shell.owl.call("release", message_id=message_id)], render.status)


@app.command()
async def pause(context: typer.Context, as_json: AsJson = False) -> None:
    """Hold all deliveries until `resume`. Sends are still accepted, and nothing is dropped."""
    shell = shell_of(context, as_json)
    shell.report([await shell.owl.call("pause")], lambda _: "Paused. Mail is held until `axiowl resume`.")


@app.command()
async def resume(context: typer.Context, as_json: AsJson = False) -> None:
    """End a pause."""
    shell = shell_of(context, as_json)
    shell.report([await shell.owl.call("resume")], lambda done: f"Resumed. Released {done['released']}.")


def _broker(status: Json) -> str:
    shown = {name.replace("_", " ").capitalize(): value for name, value in status.items() if name != "problems"}
    shown["Counts"] = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in status["counts"].items())
    shown["Paused"] = "yes" if status["paused"] else "no"
    return "\n".join([render.pairs(shown), *(f"Problem: {problem}" for problem in status["problems"])])
