"""setup and doctor. Both look at the vendors from the user's own process, so they see the user's environment."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from axiowl.cli.options import AsJson, agent_names, app, shell_of, usage
from axiowl.cli.shell import Shell
from axiowl.client.calls import seconds
from axiowl.errors import AxiOwlError
from axiowl.host.config import Config
from axiowl.model import Json

if TYPE_CHECKING:
    from axiowl.providers.edges import Edges

Providers = Annotated[
    list[str] | None, typer.Argument(metavar="[PROVIDER]...", help="Default: all that are installed.")
]
_FAULTS_FOUND = 1


@app.command()
async def setup(
    context: typer.Context,
    providers: Providers = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Make the changes without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the changes, and make none.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Undo what setup did.")] = False,
    as_json: AsJson = False,
) -> int:
    """Wire the installed providers to AxiOwl."""
    from axiowl.service.setup import Setup

    shell = shell_of(context, as_json)
    run = Setup(_edges(shell), providers or [], remove=remove)
    await run.plan()
    reports = [run.report(vendor) for vendor in run.vendors]
    has_work = any(vendor.pending for vendor in run.vendors)
    if not dry_run:
        if has_work and not yes and not _agrees(shell, _summary(reports, remove)):
            shell.warn("Nothing was changed.")
            return 1
        await run.carry_out()
        reports = [run.report(vendor) for vendor in run.vendors]
    if shell.json:
        shell.report(reports, str)
    else:
        shell.say(_summary(reports, remove))
        if dry_run:
            shell.say("This was a dry run, so nothing was changed.")
        elif not remove and any(vendor.changed for vendor in run.vendors):
            shell.say("`axiowl doctor` checks all this, and `axiowl setup --remove` undoes it.")
    return next((error.exit_status for vendor in run.vendors for error in vendor.errors), 0)


@app.command()
async def doctor(
    context: typer.Context,
    providers: Providers = None,
    round_trip: Annotated[
        str | None,
        typer.Option(metavar="T", help="Send this agent a test message to answer.", autocompletion=agent_names),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long the round trip may take.")] = "60s",
    as_json: AsJson = False,
) -> int:
    """Check the broker and each provider, and give the next step for each fault."""
    from axiowl.service import doctor as checks

    shell, limit = shell_of(context, as_json), seconds(timeout) or 0
    edges = _edges(shell)
    if round_trip is not None:
        if providers:
            raise usage("--round-trip tests one agent.", "Give it with no provider.")
        result = await checks.round_trip(shell.owl, edges, round_trip, limit, lambda it: shell.report([it], _stage))
        shell.report([result], lambda it: f"{it['to']} ({it['provider']}) replied, with {it['identity']} identity.")
        return 0
    reports = [*await checks.check_providers(edges, providers or []), await checks.check_broker(shell.owl)]
    shell.report(reports, _check)
    faults = sum(len(report["faults"]) for report in reports)
    if not shell.json:
        shell.say(f"Faults: {faults}." if faults else "No faults. `axiowl doctor --round-trip NAME` tests a session.")
    return _FAULTS_FOUND if faults else 0


def _edges(shell: Shell) -> "Edges":
    from axiowl.providers.edges import Edges

    try:
        config = Config(shell.root.config)
    except AxiOwlError:
        config = Config(os.devnull)  # the broker's check reports it; wiring and unwiring work with the defaults
    return Edges(shell.root, config)


def _agrees(shell: Shell, plan: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        hint = "See the changes with --dry-run, and make them with --yes."
        raise usage("Nothing was changed: there is no terminal to ask on.", hint)
    # The event loop takes Ctrl-C as a request to cancel, which a blocking read would not notice.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        shell.warn(plan)
        shell.write("Make these changes? [y/N] ", error=True)
        return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
    finally:
        signal.signal(signal.SIGINT, handler)


def _summary(reports: list[Json], remove: bool) -> str:
    lines = [line for report in reports if report["state"] != "not_installed" for line in _vendor(report, remove)]
    if absent := [name for report in reports if report["state"] == "not_installed" for name in report["providers"]]:
        lines.append(f"Not installed: {', '.join(absent)}")
    return "\n".join(lines)


def _vendor(report: Json, remove: bool) -> list[str]:
    headings = {
        "planned": "to remove" if remove else "to add",
        "changed": "removed" if remove else "set up",
        "unchanged": "nothing to remove" if remove else "already set up",
        "failed": "not finished" if report["changes"] else "left as it was",
    }
    lines = [f"{', '.join(report['providers'])}: {headings[report['state']]}"]
    for path in dict.fromkeys(change["path"] for change in report["changes"]):
        lines.append(f"  {path}")
        lines += (f"    {'-' if remove else '+'} {c['summary']}" for c in report["changes"] if c["path"] == path)
    lines += (f"  backup: {backup}" for backup in report["backups"])
    for problem in report["problems"]:
        lines += _fault(problem["message"], problem["hint"])
    return [*lines, f"  {report['restart']}"] if report["restart"] else lines


def _check(report: Json) -> str:
    if report["check"] == "broker":
        heading = "broker: not running"
        if report["running"]:
            counts = ", ".join(f"{report['counts'][name]} {name}" for name in ("waiting", "held", "uncertain"))
            heading = f"broker: running on {report['state_root']}; messages: {counts}"
    elif report["installed"]:
        tested = f"tested with {report['tested_version']}" if report["tested_version"] else "no version was tested"
        wired = "wired" if report["wired"] else "not wired"
        heading = f"{', '.join(report['providers'])}: version {report['version'] or 'unknown'} ({tested}), {wired}"
    else:
        heading = f"{', '.join(report['providers'])}: not installed"
    return "\n".join([heading, *(line for fault in report["faults"] for line in _fault(**fault))])


def _fault(problem: str, next_step: str) -> list[str]:
    return [f"  fault: {problem}", f"  next:  {next_step}"]


def _stage(stage: Json) -> str:
    return f"{stage['seconds']:8.3f} s  {stage['state']:20}  {stage['reason']}"
