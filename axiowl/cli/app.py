"""Running a command: in its own process, or inside the broker for the light door."""

import binascii
import functools
import inspect
import itertools
import os
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer._click.exceptions import ClickException, NoArgsIsHelpError
from typer.core import TyperGroup

from axiowl import __version__
from axiowl.cli import agents, broker, completion, controls, history, nodes, reading, sending, setup  # noqa: F401
from axiowl.cli.options import app, usage
from axiowl.cli.shell import Shell
from axiowl.client.calls import Calls
from axiowl.errors import AxiOwlError
from axiowl.model import Json, derived_id
from axiowl.wire.frames import decode, encode

if TYPE_CHECKING:
    from axiowl.providers.base import Caller
    from axiowl.service.core import Core


_FIRST = ("send", "ask", "wait", "reply", "inbox", "list", "status", "trace", "top", "setup", "doctor")
_TIPS = {
    "option: --home": "--home goes before the command.",
    "option: --json": "--json goes after the command.",
    "extra argument": "Put text that has spaces in quotes, and a name after its flag, such as --to or --as.",
}


def _version(wanted: bool) -> None:
    if wanted:
        print(f"axiowl {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    home: Annotated[str | None, typer.Option(metavar="DIR", help="The state root. Default: $AXIOWL_HOME.")] = None,
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Show it.")] = False,
) -> None:
    pass  # __main__.py has taken --home, since the light commands need it too


_command = typer.main.get_command(app)
assert isinstance(_command, TyperGroup)
_command.commands = {name: _command.commands[name] for name in _FIRST} | dict(_command.commands)
completion.replace_typers_scripts()


def run_here(argv: list[str]) -> int:
    shell = Shell(argv)
    try:
        work = _parse(shell, argv)
        if not inspect.iscoroutine(work):
            return work if isinstance(work, int) else 0
        import asyncio

        return asyncio.run(_with_client(shell, work))
    except AxiOwlError as error:
        return shell.fail(error)


async def _with_client(shell: Shell, work: Coroutine[Any, Any, int | None]) -> int:
    from axiowl.client.api import AsyncClient

    async with AsyncClient() as shell.owl:
        try:
            return await work or 0
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


def _parse(shell: Shell, argv: Sequence[str]) -> Any:
    try:
        # On Windows typer would expand %VAR% and globs inside a body.
        return _command.main(list(argv), "axiowl", standalone_mode=False, windows_expand_args=False, obj=shell)
    except NoArgsIsHelpError as error:
        shell.say(error.format_message())
        return 2
    except ClickException as error:
        context = getattr(error, "ctx", None)
        said, hint = error.format_message(), f"See `{context.command_path if context else 'axiowl'} --help`."
        raise usage(said, next((f"{tip} " for sign, tip in _TIPS.items() if sign in said), "") + hint) from None
    except typer.Abort:
        return 130


class _Detour(Exception):
    """The door must do something first. Nothing has been sent or printed."""


class _Forwarded(Shell):
    """A command inside the broker. Its output is gathered, and its calls need no socket."""

    def __init__(self, core: "Core", caller: "Caller", request: Json) -> None:
        from axiowl.service.core import Party

        self.json, self.root = "--json" in request["argv"], core.root
        self.output = bytearray(), bytearray()
        self._core, self._party, self._request = core, Party(caller), request
        self.owl = Calls(self)
        numbers = itertools.count()
        self.owl.new_id = lambda: derived_id(request["at"], f"{request['seed']} {next(numbers)}")

    def stay_here(self) -> None:
        raise _Detour(b"local 0  \n")

    def read(self, path: str, limit: int) -> bytes:
        if "input" not in self._request:
            raise _Detour(b"read %d %b \n" % (limit, _base64(os.fsencode(path))))
        return binascii.a2b_base64(self._request["input"])

    def write(self, text: str, *, error: bool = False) -> None:
        self.output[error].extend(text.encode(errors="backslashreplace"))

    async def call(self, request: Json) -> Any:
        from axiowl.service.operations import perform

        return await perform(self._core, self._party, decode(encode(request)))  # which refuses what is not Unicode

    async def post(self, request: Json) -> None:
        await self.call(request)


async def run_forwarded(core: "Core", caller: "Caller", request: Json) -> bytes:
    """The door's answer: see client/door.py."""
    shell = _Forwarded(core, caller, request)
    try:
        work = _parse(shell, request["argv"])
        status = await work if inspect.iscoroutine(work) else work
    except _Detour as detour:
        return bytes(detour.args[0])
    except AxiOwlError as error:
        status = shell.fail(error)
    return b"done %d %b %b\n" % (status or 0, _base64(shell.output[0]), _base64(shell.output[1]))


_base64 = functools.partial(binascii.b2a_base64, newline=False)
