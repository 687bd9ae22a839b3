"""What the edges share for closed sessions, with Python standing in for the vendor's program."""

import os
import sys
from types import SimpleNamespace

import anyio
import psutil
import pytest

from axiowl.host.paths import StateRoot
from axiowl.providers import processes
from axiowl.providers.base import Parcel, Verdict
from axiowl.providers.resumes import Resume, Resumes
from axiowl.settings import Settings

UNTIL_TOLD = "import os, time\nwhile not os.path.exists('end'): time.sleep(0.02)"


def resumes_in(home, spawn=lambda work: None):
    host = SimpleNamespace(
        root=StateRoot(home.root), settings=Settings(), environment=lambda: home.env, spawn=spawn, nudge=lambda _: None
    )
    return Resumes(host, "program", lambda event: "")


def parcel(message_id):
    async def begin(method, mark):
        pass

    return Parcel(message_id, "any", "session", "", f"Message from boss {message_id}", "", False, "", begin)


@pytest.mark.anyio
async def test_a_running_turn_speaks_only_for_its_own_message(home):
    async with anyio.create_task_group() as tasks:
        first, restarted = resumes_in(home, tasks.start_soon), resumes_in(home)
        resume = Resume(["-c", UNTIL_TOLD], str(home.project), b"", False, False)
        await first.deliver(parcel("later"), sys.executable, resume, lambda: True)
        verdicts = [
            (await broker.confirm(parcel(message_id), lambda: False)).verdict
            for broker in (first, restarted)
            for message_id in ("earlier", "later")
        ]
        (home.project / "end").touch()
    assert verdicts == [Verdict.POSSIBLY_SENT, Verdict.ACCEPTED] * 2


@pytest.mark.anyio
async def test_a_hold_names_all_that_a_release_would_allow(home):
    for program, folder in ((sys.executable, home.project), (sys.executable, home.path / "gone"), (None, home.project)):
        resume = Resume([], str(folder), b"", unrestricted=True, was_left=True)
        outcome = await resumes_in(home).deliver(parcel("id"), program, resume, lambda: False)
        assert outcome.verdict is Verdict.HELD and "cleared" in outcome.reason and "no sandbox" in outcome.reason


def test_a_process_is_known_again_after_a_small_correction_of_the_clock():
    me = psutil.Process()
    assert processes.from_note(processes.note_of(me, "")) == (me, "")
    assert processes.from_note(f"{os.getpid()} {me.create_time() + 1} a fact") == (me, "a fact")
    for note in (f"{os.getpid()} {me.create_time() - 60} reused", "", "garbage"):
        assert processes.from_note(note) is None
