"""send, ask and reply."""

import time
from typing import Annotated

import typer

from axiowl.cli import render
from axiowl.cli.options import (
    AsJson,
    Body,
    BodyFile,
    From,
    MessageId,
    Stdin,
    agent_names,
    app,
    require_body,
    shell_of,
    usage,
)
from axiowl.cli.reading import AnyReply, WaitTimeout, show_answers
from axiowl.cli.shell import Shell
from axiowl.client.calls import not_arrived, seconds
from axiowl.errors import AxiOwlError
from axiowl.model import Json

To = Annotated[
    list[str] | None,
    typer.Option(
        "--to",
        metavar="TARGET",
        help="A name, alias or session id, or name@node. Repeatable.",
        autocompletion=agent_names,
    ),
]
FromNode = Annotated[str | None, typer.Option("--from-node", help="The node on which --from is looked up.")]
RunId = Annotated[str | None, typer.Option("--run-id", help="A label that ties related messages together.")]
ReceiptFor = Annotated[str | None, typer.Option("--receipt-for", metavar="ID", help="The message that this answers.")]
Key = Annotated[str | None, typer.Option("--key", help="A repeat with the same key sends nothing.")]
Expires = Annotated[str | None, typer.Option("--expires", metavar="TIME", help="Give up after 90s, 10m, 2h; 0: never.")]
Method = Annotated[str | None, typer.Option("--method", help="One of the edge's methods, with no fallback.")]


@app.command()
async def send(
    context: typer.Context,
    to: To = None,
    body: Body = None,
    stdin: Stdin = False,
    body_file: BodyFile = None,
    sender: From = None,
    from_node: FromNode = None,
    run_id: RunId = None,
    receipt_for: ReceiptFor = None,
    key: Key = None,
    expires: Expires = None,
    method: Method = None,
    strict: Annotated[bool, typer.Option("--strict", help="Wait until the provider has the message.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="How long --strict waits. Default: 30s.")] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="FILE", help="Send JSON lines {to, body, from?, key?, run_id?}; - is stdin.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """Send a message. Returns once it is on disk."""
    shell, limit = shell_of(context, as_json), seconds(timeout or "30s")
    if timeout and not strict:
        raise usage("--timeout goes with --strict.", "To wait for a reply, use `axiowl ask`.")
    options = _options(sender, from_node, run_id, receipt_for, key, expires, method)
    if batch is not None:
        if to or body is not None or stdin or body_file or strict or key or from_node:
            raise usage("--batch takes its targets, bodies and keys from its lines.", "Leave the other options out.")
        shell.stay_here()
        from axiowl.cli.batch import send_batch

        return await send_batch(shell, batch, options)
    receipts = await shell.owl.send_to_all(_targets(to), require_body(shell, body, stdin, body_file), options)
    status = 0
    for receipt in await shell.owl.arrival(receipts, limit) if strict else receipts:
        if not strict or not (error := not_arrived(receipt)):
            _show_receipt(shell, receipt)
            continue
        if shell.json:
            shell.report([receipt | {"error": error.as_json()}], str)
        else:
            shell.fail(error)
        status = status or error.exit_status
    return status


@app.command()
async def ask(
    context: typer.Context,
    to: To = None,
    body: Body = None,
    stdin: Stdin = False,
    body_file: BodyFile = None,
    sender: From = None,
    from_node: FromNode = None,
    run_id: RunId = None,
    receipt_for: ReceiptFor = None,
    key: Key = None,
    expires: Expires = None,
    method: Method = None,
    timeout: WaitTimeout = "10m",
    first: AnyReply = False,
    strict: Annotated[bool, typer.Option("--strict", help="Do not wait on if one is held or does not arrive.")] = False,
    as_json: AsJson = False,
) -> int:
    """Send, wait for the replies, print them, and name who stayed silent."""
    shell, limit = shell_of(context, as_json), seconds(timeout)
    options = _options(sender, from_node, run_id, receipt_for, key, expires, method) | {"asking": True}
    receipts = await shell.owl.send_to_all(_targets(to), require_body(shell, body, stdin, body_file), options)
    ids = list(dict.fromkeys(receipt["message_id"] for receipt in receipts))
    shell.warn(f"Asked {len(ids)}. If this is cut short: axiowl wait {' '.join(ids)}")
    if strict and limit:
        began = time.monotonic()
        arrived = not any(map(not_arrived, await shell.owl.arrival(receipts, limit)))
        limit = max(0.0, limit - (time.monotonic() - began)) if arrived else 0
    return await show_answers(shell, ids, limit, first)


@app.command()
async def reply(
    context: typer.Context,
    message_id: MessageId,
    body: Body = None,
    stdin: Stdin = False,
    body_file: BodyFile = None,
    sender: Annotated[str | None, typer.Option("--from", help="Who replies. Default: the message's target.")] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a message's sender."""
    shell = shell_of(context, as_json)
    receipt = await shell.owl.reply(message_id, require_body(shell, body, stdin, body_file), sender=sender)
    _show_receipt(shell, receipt.as_dict())


def _targets(to: list[str] | None) -> list[str]:
    if not to:
        raise AxiOwlError("empty_target", "No target is named.", "Give --to NAME; `axiowl list agents` shows names.")
    return to


def _options(*values: str | None) -> Json:
    names = ("from", "from_node", "run_id", "receipt_for", "key", "expires", "method")
    given: Json = {name: value for name, value in zip(names, values, strict=True) if value is not None}
    return given | ({"expires": seconds(given["expires"])} if "expires" in given else {})


def _show_receipt(shell: Shell, receipt: Json) -> None:
    shell.report([receipt], lambda each: render.receipt(each, shell.root.log("delivery")))
