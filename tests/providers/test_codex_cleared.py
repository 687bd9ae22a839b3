"""The real Codex, when a terminal leaves its thread for another."""

import pytest

from axiowl.providers import vendor_db
from tests.rig.home import until
from tests.rig.responses import own_tool
from tests.rig.vendors.codex import Codex

pytestmark = [pytest.mark.needs(*Codex.needs), pytest.mark.timeout(480)]


def configure(codex, old, new):
    codex.config.write_text(codex.config.read_text().replace(old, new, 1))


def held(codex, to, body):
    message_id = codex.home.send(to, body)
    status = codex.home.reaches(message_id, "held", "seen")
    assert status["state"] == "held" and "cleared" in status["reason"]
    assert not codex.model.turns_with(body)
    return message_id


def test_clearing_while_the_broker_runs(home, model):
    """With no shell snapshots Codex logs no opening, so all of this rests on what the broker sees for itself."""
    codex = Codex(home, model)
    configure(codex, "[features]", "[features]\nshell_snapshot = false")
    session = codex.set_up().open("worker")

    # A subagent shares the terminal's port, and replaces nothing.
    session.prompt(own_tool("spawn_agent", "multi_agent_v1", message="sub-task"))
    model.sees("sub-task")
    home.reaches(home.send("worker", "note-before"), "seen")
    codex.finishes(session.id)

    # The daemon keeps the old thread loaded. Its name goes to an open thread that takes it.
    first = session.switch("/clear")
    released, kept = held(codex, "worker", "PING:released"), home.send(first, "note-kept")
    assert first in codex.call("thread/loaded/list")["data"]
    assert (codex.row(first)["reach"], codex.row(session.id)["reach"]) == ("on_resume", "wakes_now")
    session.retitle("worker")
    home.reaches(home.send("worker", "note-by-name"), "seen")
    assert model.sees("note-by-name").session == session.id

    # A release is for one message. Opening the thread ends the hold, and leaves the other thread.
    home.run("release", released)
    home.reaches(released, "replied")
    home.reaches(kept, "held")
    codex.finishes(first)
    assert codex.row(session.id)["reach"] == "wakes_now" and not model.turns_with("note-kept")
    session.prompt(f"/resume {first}")
    home.reaches(kept, "seen")
    session.shows("note-kept")
    codex.finishes(first)
    second, session.id = session.id, first
    held(codex, second, "note-second")

    # Nobody asks about this one until the terminal, the daemon and the broker have all gone.
    session.switch("/new")
    until(lambda: first in (home.root / "run" / "cleared" / "codex.json").read_text())
    session.kill()
    home.kill_broker()
    held(codex, first, "note-after-restart")

    # A terminal in a process of its own keeps both threads locked.
    apart = codex.open("apart", "--no-daemon")
    held(codex, apart.switch("/clear"), "note-apart")


def test_clearing_while_no_broker_runs(home, model):
    codex = Codex(home, model)
    configure(codex, "[features]", "thread_unload_delay_secs = 1\n[features]")
    session = codex.open("cleared")
    cleared = session.switch("/clear")
    session.retitle("reopened")
    session.prompt("second thread")
    codex.finishes(session.id)
    reopened = session.switch("/new")
    session.prompt(f"/resume {reopened}")
    session.shows("second thread")

    # A side chat is a new thread of the same terminal, shown beside the old one.
    session.switch("/side aside")
    model.sees("aside")
    logged = "SELECT id FROM logs WHERE thread_id = ? AND target = 'codex_core::shell_snapshot'"
    until(lambda: vendor_db.query(codex.folder / "logs_2.sqlite", logged, [session.id]), 90)
    assert cleared not in codex.call("thread/loaded/list")["data"]
    assert not home.root.exists()

    codex.set_up()
    assert codex.row(reopened)["reach"] == "wakes_now"
    session.kill()
    waiting = held(codex, "cleared", "note-cleared")
    home.reaches(home.send("reopened", "note-merely-closed"), "seen")
    session = codex.resume(cleared)
    session.shows("note-cleared")
    home.reaches(waiting, "seen")
    codex.finishes(cleared)

    # The parent of a fork stays loaded, so only the log tells of the return to it.
    waiting = held(codex, session.switch("/fork"), "note-parent")
    session.prompt(f"/resume {cleared}")
    home.reaches(waiting, "seen")
    held(codex, session.id, "note-fork")
