"""broker, config and mcp."""

import dataclasses
import time
from typing import Annotated

import typer

from axiowl.cli.options import AsJson, app, group, shell_of
from axiowl.errors import AxiOwlError
from axiowl.host import config as config_file
from axiowl.host import files
from axiowl.settings import KEYS, Settings, parse_setting

broker = group("broker", "Run or stop the process that owns the state root. Commands start it when they need it.")
config = group("config", "Read or change config.toml. A running broker takes changes at once.")
_STOP_SECONDS = 30


@broker.command("run")
def run_broker(context: typer.Context) -> None:
    """Run the broker in the foreground."""
    import importlib

    shell = shell_of(context, False)
    # By name: the broker serves this command line, so it lies above it.
    importlib.import_module("axiowl.broker.process").run(
        lambda: shell.warn(f"The broker is serving {shell.root.path}.")
    )


@broker.command()
def stop(context: typer.Context, as_json: AsJson = False) -> None:
    """Stop the broker, once handoffs under way have finished. Queued mail stays on disk."""
    import filelock

    from axiowl.client.dial import NotRunning, dial

    shell = shell_of(context, as_json)
    try:
        connection = dial(shell.root, {"role": "stop"})
    except NotRunning:
        shell.report([{"stopped": False}], lambda _: "No broker is running.")
        return
    deadline, endpoint = time.monotonic() + _STOP_SECONDS, files.stamp(shell.root.endpoint)
    lock = filelock.FileLock(shell.root.lock, blocking=False)
    while time.monotonic() < deadline:
        try:
            with lock:
                break
        except filelock.Timeout:
            if files.stamp(shell.root.endpoint) not in (endpoint, None):
                break  # a caller has started the next one already
        time.sleep(0.02)
    else:
        raise AxiOwlError("timeout", "The broker has not stopped.", f"See {shell.root.broker_log}.")
    connection.close()
    shell.report([{"stopped": True}], lambda _: "The broker has stopped.")


@config.command()
def get(
    context: typer.Context,
    key: Annotated[str | None, typer.Argument(help="A setting. Default: all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show settings. Durations are in seconds."""
    shell = shell_of(context, as_json)
    if key is not None and key not in KEYS:
        parse_setting(key, "")
    values = _values(config_file.read(shell.root.config), [key] if key else list(KEYS))
    shell.report(values, lambda each: _spell(each["value"]) if key else f"{each['key']} = {_spell(each['value'])}")


@config.command("set")
def set_(context: typer.Context, key: str, value: str, as_json: AsJson = False) -> None:
    """Change a setting, keeping the file's comments."""
    shell = shell_of(context, as_json)
    try:
        shell.root.create()
        config_file.write(shell.root.config, key, value)
    except OSError as error:
        raise files.cannot_write(shell.root.config, error) from None
    shell.report(_values(config_file.read(shell.root.config), [key]), lambda each: f"{key} = {_spell(each['value'])}")


@app.command()
def mcp(
    mailbox: Annotated[
        str | None,
        typer.Option("--as", help="For a host that names no session: send as this mailbox, made if missing."),
    ] = None,
) -> int:
    """Serve MCP on standard input and output."""
    from axiowl.client.pipe import Pipe

    return Pipe(mailbox).run()


def _values(settings: Settings, keys: list[str]) -> list[dict[str, object]]:
    values = dataclasses.asdict(settings)
    return [{"key": key, "value": values[KEYS[key].name]} for key in keys]


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
