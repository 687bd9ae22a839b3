"""kill -9 of the broker, at random and at the moments that matter."""

import contextlib

import axiowl
from bench.soak import soak
from tests.rig.home import until
from tests.rig.mcp_host import McpHost


def test_a_short_soak_loses_and_doubles_nothing_and_open_mcp_sessions_carry_on(home, puppets):
    """Sixteen tasks send at once, beside a thread, the command, a batch, an asker and two MCP sessions."""
    figures = soak(home, puppets, kills=8, seed=7)
    assert figures["pushed to sessions"] and figures["seen"] and figures["replied"]


def test_mail_that_a_session_was_reading_is_not_also_pushed_to_it(home, puppets, owl):
    session = puppets.set("s", mode="busy")
    question = owl.send("mailbox", "question", sender=session).message_id
    reply = owl.reply(question, "run the migration").message_id
    with axiowl.Client() as reader:
        assert reader.call("wait", ids=[question], timeout=0.0, first=False)[0]["reply"]  # and never says `written`
        puppets.set(session, mode="ok")
        home.kill_broker()
    later = owl.send(session, "later").message_id
    until(lambda: owl.status(later).state == "seen")
    assert puppets.handed(session) == [later] and owl.status(reply).state == "uncertain"
    with contextlib.closing(McpHost(home, meta={"puppet": session})) as host:
        (mail,) = host.call("read_inbox")["messages"]
        assert (mail["message_id"], mail["redelivered"]) == (reply, True)
        until(lambda: owl.status(reply).state == "seen")
