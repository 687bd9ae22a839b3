"""broker, config and mcp."""

import dataclasses
import shlex
import time
from typing import TYPE_CHECKING, Annotated

import typer

from axiowl.cli.options import AsJson, app, group, shell_of
from axiowl.errors import AxiOwlError
from axiowl.host import config as config_file
from axiowl.host import files
from axiowl.host.paths import StateRoot
from axiowl.settings import KEYS, Settings, parse_setting

if TYPE_CHECKING:
    from axiowl.host.login import LoginItem

broker = group("broker", "Run or stop the process that owns the state root. Commands start it when they need it.")
config = group("config", "Read or change config.toml. A running broker takes changes at once.")
_STOP_SECONDS = 30
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]


@broker.command("run")
def run_broker(
    context: typer.Context,
    unless_running: Annotated[bool, typer.Option("--unless-running", help="Exit 0 if one already runs.")] = False,
) -> None:
    """Run the broker in the foreground."""
    import importlib

    shell = shell_of(context, False)
    try:
        # By name: the broker serves this command line, so it lies above it.
        importlib.import_module("axiowl.broker.process").run(
            lambda: shell.warn(f"The broker is serving {shell.root.path}.")
        )
    except AxiOwlError as error:
        if not unless_running or error.code != "broker_running":
            raise
        shell.warn(error.message)


@broker.command()
async def start(context: typer.Context, as_json: AsJson = False) -> None:
    """Start the broker in the background, unless one runs."""
    shell = shell_of(context, as_json)
    pid = (await shell.owl.call("status"))["broker_pid"]
    shell.report([{"broker_pid": pid}], lambda _: f"The broker is serving {shell.root.path}.")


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


@broker.command()
async def install(context: typer.Context, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Start the broker now and at each login: a systemd user unit, a launchd agent or a Windows task."""
    shell = shell_of(context, as_json)
    item = _login_item(shell.root)
    text = item.text()
    if dry_run:
        plain = "\n".join([f"Would write {item.path}:", "", text, "Would run:", *map(shlex.join, item.register)])
    else:
        await item.install()
        plain = f"The broker now starts at login, as {item.name} ({item.path})."
    facts = {"name": item.name, "path": str(item.path), "text": text, "commands": item.register}
    shell.report([{"installed": not dry_run, **facts}], lambda _: plain)


@broker.command()
async def uninstall(context: typer.Context, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Undo `broker install`. Commands still start the broker when they need it."""
    shell = shell_of(context, as_json)
    item = _login_item(shell.root)
    if not (is_there := item.path.exists()):
        plain = "The broker does not start at login."
    elif dry_run:
        plain = f"Would run:\n{shlex.join(item.unregister)}\nWould delete {item.path}"
    else:
        await item.uninstall()
        plain = "The broker no longer starts at login."
    facts = {"name": item.name, "path": str(item.path), "commands": [item.unregister] * is_there}
    shell.report([{"uninstalled": is_there and not dry_run, **facts}], lambda _: plain)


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


def _login_item(root: StateRoot) -> "LoginItem":
    from axiowl.host.login import login_item
    from axiowl.providers.steps import Wiring

    return login_item(root, Wiring(root).command())


def _values(settings: Settings, keys: list[str]) -> list[dict[str, object]]:
    values = dataclasses.asdict(settings)
    return [{"key": key, "value": values[KEYS[key].name]} for key in keys]


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
