"""Checks of each vendor's wiring and of the broker, and a real message there and back. It repairs nothing."""

import contextlib
import re
import secrets
import shutil
import time
from collections.abc import Callable, Sequence

import anyio

from axiowl.client.calls import Calls
from axiowl.errors import AxiOwlError
from axiowl.model import DEAD, LOCAL, MAILBOX, Json, State
from axiowl.providers.base import Edge, Finding
from axiowl.providers.edges import Edges
from axiowl.providers.table import PROVIDERS
from axiowl.service import setup
from axiowl.service.setup import Vendor

_CHECK_SECONDS = 60
_POLL_SECONDS = 0.01
_STOPPED = {State.REPLIED, State.HELD, State.UNCERTAIN, *DEAD}
_NEXT_STEPS = {
    State.ACCEPTED: "Open the session and let it go idle. Restart it if it was open before `axiowl setup`.",
    State.HELD: "Lift the hold as its reason says, then try again.",
    State.AT_PROVIDER: "Look in the session for a dialog. If it shows nothing, this version may drop messages.",
    State.UNCERTAIN: "Look for it in the session. If it is not there, this version may drop messages.",
    State.SEEN: "Look in the session for an approval dialog, and check that it lists AxiOwl's tools.",
    State.REPLIED: "The route works both ways, but the model did not do as asked. Try again.",
}


async def check_providers(edges: Edges, providers: Sequence[str]) -> list[Json]:
    """One report for each vendor. Their programs are slow to start, so all are asked at once."""
    reports: dict[str, Json] = {}

    async def check(vendor: Vendor) -> None:
        reports[vendor.name] = await _check_vendor(edges, vendor)

    vendors = setup.vendors(edges, providers)
    async with anyio.create_task_group() as group:
        for vendor in vendors:
            group.start_soon(check, vendor)
    return [reports[vendor.name] for vendor in vendors]


async def _wired_elsewhere(vendor: Vendor) -> bool:
    return any([await step.is_present() for step in vendor.pending])


async def _check_vendor(edges: Edges, vendor: Vendor) -> Json:
    edge, command = vendor.edges[0], f"`axiowl setup {vendor.providers[0]}`"
    version, is_wired, faults = "", False, []
    if vendor.is_installed:
        with vendor.noting_faults(), anyio.fail_after(_CHECK_SECONDS):
            await setup.survey(edges, vendor)
            is_wired = not vendor.pending and not vendor.errors
            if is_wired:
                faults += _moved_program(edges, vendor, command)
            elif not edges.install(vendor.providers[0]) and await _wired_elsewhere(vendor):
                problem = f"It is wired to another state root than {edges.root.path}, where its replies then go."
                faults.append(Finding(problem, f"Check AXIOWL_HOME. To move it to this one, run {command}."))
            elif len(vendor.pending) == len(vendor.steps) and not vendor.errors:
                faults.append(Finding("It is not set up.", f"Run {command}."))
            else:
                problems = (f"{step.path} lacks {step.summary}, or has another form of it." for step in vendor.pending)
                faults += (Finding(problem, f"Run {command}.") for problem in problems)
            version = await _version(edge)
            for each in vendor.edges:
                faults += await each.findings()
    faults += (Finding(error.message, error.hint) for error in vendor.errors)
    return {
        "check": "provider",
        "providers": vendor.providers,
        "installed": vendor.is_installed,
        "version": version,
        "tested_version": next(filter(None, (row.tested_version for row in edge.support.values())), ""),
        "wired": is_wired,
        "faults": [fault._asdict() for fault in dict.fromkeys(faults)],
    }


def _moved_program(edges: Edges, vendor: Vendor, command: str) -> list[Finding]:
    """The broker finds a vendor's program on the PATH that `setup` recorded, which an upgrade can leave behind."""
    edge, path = vendor.edges[0], edges.install(vendor.providers[0]).get("PATH")
    if not path or not (program := edge.host.program()):
        return []
    if any(shutil.which(name, path=path) for name in edge.programs):
        return []
    return [Finding(f"{program} is not on the PATH that setup recorded for the broker.", f"Run {command}.")]


async def _version(edge: Edge) -> str:
    """The number alone, without the product's name; empty if it cannot be told."""
    with contextlib.suppress(OSError):
        if found := re.search(r"\d+(\.\d+)+(-\w+)*", await edge.version()):
            return found[0]
    return ""


async def check_broker(owl: Calls) -> Json:
    """Starts the broker if it is not running: that it can start is part of the check."""
    try:
        status = await owl.call("status")
    except AxiOwlError as error:
        return {"check": "broker", "running": False, "faults": [Finding(error.message, error.hint)._asdict()]}
    faults = [Finding(problem, "The broker reads the file again once it is saved.") for problem in status["problems"]]
    if status["paused"]:
        faults.append(Finding("Delivery is paused.", "Run `axiowl resume`."))
    return {
        "check": "broker",
        "running": True,
        **{name: status[name] for name in ("broker_pid", "version", "state_root", "counts")},
        "faults": [fault._asdict() for fault in faults],
    }


async def round_trip(owl: Calls, edges: Edges, target: str, timeout: float, on_stage: Callable[[Json], None]) -> Json:
    """Send a nonce from the operator's mailbox and wait for it to come back. Raises if it does not.

    Stages are seen by polling, so one that lasts under a hundredth of a second may be missed.
    """
    nonce = secrets.token_hex(4)
    body = f"`axiowl doctor` is testing this route with PING:{nonce}. Send the reply PONG:{nonce}, and do nothing else."
    began = time.monotonic()
    # The expiry keeps a test that was interrupted from waking its session hours later.
    (status,) = await owl.send_to_all([target], body, {"from": MAILBOX, "expires": timeout + 60, "asking": True})
    message_id, shown = status["message_id"], None
    while True:
        elapsed = time.monotonic() - began
        if (status["state"], status["reason"]) != shown:
            shown = status["state"], status["reason"]
            on_stage({"check": "stage", "state": shown[0], "reason": shown[1], "seconds": round(elapsed, 3)})
        if status["state"] in _STOPPED or elapsed > timeout:
            break
        await anyio.sleep(max(_POLL_SECONDS, min(elapsed / 100, 0.25)))
        (status,) = await owl.call("statuses", ids=[message_id])
    (answer,) = await owl.wait(message_id, timeout=0)
    if answer.reply and nonce in answer.reply.body:
        facts = {name: answer[name] for name in ("message_id", "to", "provider")}
        return {"check": "round_trip", **facts, "identity": answer.reply.identity, "seconds": round(elapsed, 3)}
    with contextlib.suppress(AxiOwlError):  # too late, once the provider has it
        await owl.cancel(message_id)
    raise await _failure(edges, answer.as_dict(), timeout)


async def _failure(edges: Edges, status: Json, timeout: float) -> AxiOwlError:
    message_id, state, provider = status["message_id"], status["state"], status["provider"]
    version, about = "", provider
    if status["node_id"] != LOCAL:
        about += f" on {status['node_id']}"
    elif provider in PROVIDERS and provider != MAILBOX:
        edge = edges.of(provider)
        version, tested = await _version(edge), edge.support[provider].tested_version
        about += f" {version or 'of unknown version'}" + (f", tested with {tested}" if tested else "")
    what = f"ended {state}" if state in _STOPPED else f"was still {state} after {timeout:g} s"
    reason = "the reply lacks the nonce" if state == State.REPLIED else status["reason"]
    next_step = _NEXT_STEPS.get(state, "")
    if provider == MAILBOX and state not in _STOPPED:
        next_step = "A mailbox answers only while a program reads it and replies."
    return AxiOwlError(
        "delivery_failed" if state in _STOPPED else "timeout",
        f"The round trip to {status['to']} ({about}) {what}: {reason}.",
        f"{next_step} `axiowl trace {message_id}` shows each step.".lstrip(),
        message_id=message_id,
        state=state,
        provider=provider,
        version=version,
    )
