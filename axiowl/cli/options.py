"""The one typer application, and the options that commands share.

A command is an `async def` that returns its exit status, or None for 0. Typer hands its coroutine back unstarted, so
the same definition runs in the command's own process and, for the quick commands, inside the broker.
"""

from typing import Annotated

import typer

from axiowl.cli.shell import Shell
from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.settings import MAX_BODY_BYTES, body_over_any_limit

app = typer.Typer(
    help="Send a message to any AI coding session by name, durably, and get the reply.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def group(name: str, help: str) -> typer.Typer:
    made = typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(made, name=name)
    return made


def agent_names(context: typer.Context, incomplete: str) -> list[str]:
    from axiowl.cli.completion import complete_agent

    return complete_agent(incomplete, context.obj or "")


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object per line, errors included.")]
Target = Annotated[str, typer.Argument(help="A name, alias or session id.", autocompletion=agent_names)]
MessageId = Annotated[str, typer.Argument(metavar="ID", help="A message id, from its receipt.")]
Body = Annotated[str | None, typer.Option("--body", help="The text. Other users can see arguments: prefer --stdin.")]
Stdin = Annotated[bool, typer.Option("--stdin", help="Read the text from standard input.")]
BodyFile = Annotated[str | None, typer.Option("--body-file", metavar="FILE", help="Read the text from a file.")]
From = Annotated[
    str | None,
    typer.Option(
        "--from",
        help="Who sends, and gets replies. Default: this shell's session, else mailbox.",
        autocompletion=agent_names,
    ),
]


def shell_of(context: typer.Context, as_json: bool) -> Shell:
    shell: Shell = context.obj
    shell.json = as_json
    return shell


def usage(message: str, hint: str) -> AxiOwlError:
    return AxiOwlError("bad_request", message, hint)


def read_body(shell: Shell, body: str | None, stdin: bool, body_file: str | None) -> str | None:
    """The text, from whichever one of the three was given."""
    if (body is not None) + stdin + (body_file is not None) > 1:
        raise usage("The text was given more than once.", "Use one of --body, --stdin and --body-file.")
    if not stdin and body_file is None:
        return body
    most = 2 * MAX_BODY_BYTES + 2  # as UTF-16
    if len(data := shell.read(body_file or "-", most + 1)) > most:
        raise body_over_any_limit()
    return files.decode(data, body_file or "standard input")


def require_body(shell: Shell, body: str | None, stdin: bool, body_file: str | None) -> str:
    if (text := read_body(shell, body, stdin, body_file)) is None:
        raise AxiOwlError("empty_body", "No text was given.", "Use --body TEXT, --stdin or --body-file FILE.")
    return text
