"""inbox and wait. Mail is printed first and confirmed after, so a reader that dies loses none."""

import asyncio
import time
from typing import Annotated

import typer

from axiowl.cli import render
from axiowl.cli.options import AsJson, agent_names, app, shell_of, usage
from axiowl.cli.progress import Progress
from axiowl.cli.shell import Shell
from axiowl.client.calls import seconds
from axiowl.errors import NOT_DELIVERED, TIMED_OUT
from axiowl.model import DEAD, MAILBOX, Json, State

WaitTimeout = Annotated[str, typer.Option("--timeout", metavar="TIME", help="How long to wait: 90s, 10m, 2h.")]
AnyReply = Annotated[bool, typer.Option("--any", help="Stop at the first reply.")]
_PROGRESS_SECONDS = 0.25


@app.command()
async def inbox(
    context: typer.Context,
    mailbox: Annotated[str, typer.Option("--as", help="The mailbox to read.", autocompletion=agent_names)] = MAILBOX,
    wait: Annotated[str, typer.Option(metavar="TIME", help="Wait this long for the first message.")] = "0",
    follow: Annotated[bool, typer.Option("--follow", help="Go on printing mail as it comes.")] = False,
    peek: Annotated[bool, typer.Option("--peek", help="Leave the mail unread.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take at most this many.")] = None,
    purge: Annotated[bool, typer.Option("--purge", help="Cancel all unread mail without showing it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Read a mailbox's unread mail, oldest first."""
    shell, timeout = shell_of(context, as_json), seconds(wait)
    if purge:
        if follow or peek or limit or timeout:
            raise usage("--purge cancels all unread mail.", "Give it with no --peek, --limit, --wait or --follow.")
        shell.report([await shell.owl.call("purge", mailbox=mailbox)], lambda done: f"Purged {done['purged']}.")
        return
    shown = after = 0
    while True:
        async for page in shell.owl.pages(mailbox, None if follow else timeout, limit and limit - shown, peek, after):
            shell.report(page, render.mail)
            shown += len(page)
            if peek:
                after = page[-1]["position"]
            else:
                await shell.owl.written(page)
        if not follow or shown == limit:
            break
    if not shown and not shell.json:
        shell.warn("No unread mail.")


@app.command()
async def wait(
    context: typer.Context,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Message ids, from receipts or from ask.")],
    timeout: WaitTimeout = "10m",
    first: AnyReply = False,
    as_json: AsJson = False,
) -> int:
    """Wait for the replies to messages, from any process, at any later time."""
    return await show_answers(shell_of(context, as_json), ids, seconds(timeout), first)


async def show_answers(shell: Shell, ids: list[str], timeout: float | None, first: bool) -> int:
    """On a terminal, each reply is printed as it comes."""
    shown: set[str] = set()

    async def show(answers: list[Json]) -> None:
        fresh = [answer for answer in answers if answer["message_id"] not in shown]
        shell.report(fresh if shell.json else sorted(fresh, key=lambda answer: not answer["reply"]), _answer)
        shown.update(answer["message_id"] for answer in fresh)
        await shell.owl.written([answer["reply"] for answer in fresh if answer["reply"]])

    with Progress(shell) as progress:
        waiting = asyncio.ensure_future(shell.owl.gather(ids, timeout, first))
        began = time.monotonic()
        try:
            while progress.is_live and not (await asyncio.wait([waiting], timeout=_PROGRESS_SECONDS))[0]:
                statuses = await shell.owl.call("statuses", ids=ids)
                come = [s["message_id"] for s in statuses if s["reply_id"] and s["message_id"] not in shown]
                if come and not shell.json:
                    progress.clear()
                    await show(await shell.owl.gather(come, 0, first=False))
                progress.show(_tally(statuses, time.monotonic() - began))
            answers = await waiting
        finally:
            waiting.cancel()
    await show(answers)
    unanswered = [answer for answer in answers if not answer["reply"]]
    if not unanswered or (first and len(unanswered) < len(answers)):
        return 0
    if not (silent := [answer for answer in unanswered if answer["state"] not in DEAD]):
        return NOT_DELIVERED
    if not shell.json:
        shell.warn(f"To go on waiting: axiowl wait {' '.join(answer['message_id'] for answer in silent)}")
    return TIMED_OUT


def _tally(statuses: list[Json], elapsed: float) -> str:
    replied = sum(status["state"] == State.REPLIED for status in statuses)
    pending = [f"{render.target(s)} ({s['state']})" for s in statuses if s["state"] not in (State.REPLIED, *DEAD)]
    return f"{elapsed:.0f}s  {replied}/{len(statuses)} replied; waiting for {', '.join(pending[:20])}"


def _answer(answer: Json) -> str:
    if answer["reply"]:
        return render.mail(answer["reply"])
    text = f"No reply from {render.target(answer)}: {answer['state']} ({answer['reason']})"
    if others := answer["other_mail"]:
        text += f"\n  It has sent {len(others)} other message(s) since, unread: {', '.join(others)}"
    return text
