"""Checks that read the same for each terminal that AxiOwl reaches through a plugin. Each leaves the session idle."""

from tests.rig.home import until
from tests.rig.model import call


def row_of(home, session_id):
    return next(row for row in home.lines("list", "agents", "--all") if row["provider_session_id"] == session_id)


def sender_of(home, body):
    """The session id that the host gave for the next mail to the operator, which must have this body."""
    (mail,) = until(lambda: [each for each in home.lines("inbox", "--wait", "5") if each["from"] != "axiowl"], 90)
    assert (mail["body"], mail["identity"]) == (body, "provider")
    return next(
        row["provider_session_id"] for row in home.lines("list", "agents") if row["display_name"] == mail["from"]
    )


def writes_as(home, session, body):
    """Type a turn that writes to the operator, and return the session id that it came from."""
    session.prompt(call("axiowl_send_message", to="mailbox", body=body))
    sender = sender_of(home, body)
    until(session.is_idle)
    return sender


def handed_over(home, to, body):
    """Send a message, and return its id once the handoff has begun."""
    sent = home.send(to, body)
    until(lambda: any((line.get("message_id"), line["event"]) == (sent, "handoff_started") for line in home.evidence()))
    return sent


def mail_waits_behind_a_dialog(home, model, session, dialog):
    """`dialog` is on the screen now, asking whether to run `touch approved`."""
    session.shows(dialog)
    waiting = home.json("send", "--to", session.id, "--body", "after the dialog")
    assert (waiting["state"], waiting["reason"]) == ("accepted_by_axiowl", "the session is busy")
    home.run("wait", waiting["message_id"], "--timeout", "2", status=5)
    assert dialog in session.terminal.screen() and not model.turns_with("after the dialog")
    session.terminal.press("Escape")
    home.reaches(waiting["message_id"], "seen")
    model.sees("after the dialog")
    until(session.is_idle)
    assert len(model.turns_with("after the dialog")) == 1 and not (home.project / "approved").exists()


def a_handoff_cut_short_is_confirmed(home, model, session):
    until(lambda: row_of(home, session.id)["reach"] == "wakes_now")
    with session.frozen():
        cut = handed_over(home, session.id, "across the crash")
        home.kill_broker()
        home.reaches(cut, "uncertain")
    home.reaches(cut, "seen")
    model.sees("across the crash")
    until(session.is_idle)
    assert len(model.turns_with("across the crash")) == 1


def a_typed_turn_resets_the_depth(home, model, session):
    def held():
        return {line["message_id"] for line in home.evidence() if line.get("state") == "held"} - before

    before = set()
    before = held()
    home.run("config", "set", "brake.total_hops", "1")
    second_hop = call("axiowl_send_message", to=session.id, body="too deep")
    session.prompt(call("axiowl_send_message", to=session.id, body=second_hop))
    home.run("cancel", *until(held, 90))
    until(session.is_idle)
    session.prompt(call("axiowl_send_message", to=session.id, body="shallow again"))
    model.sees("shallow again")
    home.run("config", "set", "brake.total_hops", "200")
    until(session.is_idle)


def files_under(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def setup_is_undone_exactly(home, provider, folder):
    """Returns the files as two runs of setup left them."""
    began = files_under(folder)
    home.run("setup", provider, "--yes")
    wired = files_under(folder)
    home.run("setup", provider, "--yes")
    assert began != wired == files_under(folder)
    home.run("setup", provider, "--remove", "--yes")
    assert files_under(folder) == began
    return wired
