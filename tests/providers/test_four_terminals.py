"""Codex, Claude Code, OpenCode and Copilot CLI, open at once in one home after one `axiowl setup`.

They are slow to start, so there is one test, in stages.
"""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig.four_terminals import TERMINALS
from tests.rig.home import until
from tests.rig.model import call, reply_arguments

PATIENCE = 180


@pytest.mark.timeout(900)
@pytest.mark.needs(*{name for vendor in TERMINALS.values() for name in vendor.needs})
def test_four_terminals(home, model):
    with contextlib.ExitStack() as stack:
        vendors = {name: stack.enter_context(contextlib.closing(kind(home, model))) for name, kind in TERMINALS.items()}
        home.run("setup", "--yes")
        with ThreadPoolExecutor() as pool:
            sessions = dict(zip(vendors, pool.map(lambda name: vendors[name].open(name), vendors), strict=True))

        began = time.monotonic()
        every_pair_talks(home, model, sessions)
        # That was 36 messages, so four more fit in the same time however loaded the machine is.
        one_ask_outlives_a_crash(home, model, max(10, time.monotonic() - began))
        a_loop_is_held_until_released(home, model)
        the_doctor_agrees(home)


def readers(model, sessions, words):
    """Whose turns these words arrived in. Copilot alone does not name its session to the model."""
    names = {"": "copilot"} | {session.id: name for name, session in sessions.items()}
    return [names[turn.session] for turn in model.turns_with(words)]


def every_pair_talks(home, model, sessions):
    pairs = list(itertools.permutations(sessions, 2))
    for sender, target in pairs:
        home.send(sender, call("axiowl_send_message", to=target, body=f"PING:{sender}-to-{target}"))
    for sender, target in pairs:
        question_id = reply_arguments(model.sees(f"PING:{sender}-to-{target}", PATIENCE).text)["receipt_for"]
        question = home.reaches(question_id, "replied", timeout=PATIENCE)
        answer = home.reaches(question["reply_id"], "seen", timeout=PATIENCE)
        for status, source, destination in ((question, sender, target), (answer, target, sender)):
            assert (status["from"], status["identity"]) == (source, "provider")
            assert status["provider"] == TERMINALS[destination].provider
            assert status["provider_session_id"] == sessions[destination].id
        reply = model.sees(f"PONG:{sender}-to-{target}", PATIENCE).text
        assert f"Message from {target}\n" in reply and f"Provider: {TERMINALS[target].provider}." in reply
    for sender, target in pairs:
        assert readers(model, sessions, f"PING:{sender}-to-{target}") == [target]
        assert readers(model, sessions, f"PONG:{sender}-to-{target}") == [sender]
    assert home.lines("inbox") == []


def one_ask_outlives_a_crash(home, model, timeout):
    home.run("create", "--provider", "mailbox", "--name", "silent")
    targets = [word for name in (*TERMINALS, "silent") for word in ("--to", name)]

    def replies(answers):
        return {each["to"]: each["reply"] and (each["reply"]["from"], each["reply"]["body"]) for each in answers}

    def expected(body):
        return {name: (name, body) for name in TERMINALS} | {"silent": None}

    asked = home.run("ask", *targets, "--body", "PING:first", "--timeout", int(timeout), status=5, timeout=2 * timeout)
    assert asked.stdout.count("PONG:first") == 4 and "No reply from silent" in asked.stdout
    assert all(f"Message from {name}\n" in asked.stdout for name in TERMINALS)

    with home.start("ask", *targets, "--body", "PING:second") as asker:
        try:
            until(lambda: len(model.turns_with("PING:second")) == 4, PATIENCE)
        finally:
            asker.kill()
    home.kill_broker()  # while the sessions are answering
    unread = home.lines("inbox", "--as", "silent", "--peek")
    assert [mail["body"] for mail in unread] == ["PING:first", "PING:second"]

    for word, mail in zip(("first", "second"), unread, strict=True):
        ids = [reply_arguments(turn.text)["receipt_for"] for turn in model.turns_with(f"PING:{word}")]
        home.run("wait", *ids, "--timeout", PATIENCE, timeout=2 * PATIENCE)
        answers = home.lines("wait", *ids, mail["message_id"], "--timeout", "0", status=5)
        assert replies(answers) == expected(f"PONG:{word}")
        assert len(model.turns_with(f"PING:{word}")) == 4
    assert home.lines("inbox") == []


def a_loop_is_held_until_released(home, model):
    hops = 4
    home.run("config", "set", "brake.hops", hops)

    def held(count):
        def ids():
            lines = [line for line in home.evidence() if line.get("state") == "held"]
            return list(dict.fromkeys(line["message_id"] for line in lines))

        return home.json("status", until(lambda: ids()[count - 1 :], PATIENCE)[0])

    home.send("codex", call("axiowl_send_message", to="claude", body="ECHO"))
    first = held(1)
    assert first["state"] == "held" and "loop brake" in first["reason"] and first["identity"] == "provider"
    until(lambda: any(first["reason"] in str(turn.tool_results) for turn in model.turns), PATIENCE)  # its sender knows
    assert len(model.turns_with("ECHO")) == hops

    home.run("release", first["message_id"])
    home.reaches(first["message_id"], "replied", timeout=PATIENCE)
    second = held(2)
    assert hops < len(model.turns_with("ECHO")) <= 2 * hops + 1
    home.run("cancel", second["message_id"])


def the_doctor_agrees(home):
    installed = [report for report in home.lines("doctor") if report.get("installed")]
    assert len(installed) == 4
    assert all(report["wired"] and report["version"] == report["tested_version"] for report in installed), installed
    for name, vendor in TERMINALS.items():
        *stages, result = home.lines("doctor", "--round-trip", name, "--timeout", PATIENCE, timeout=2 * PATIENCE)
        assert (stages[0]["state"], stages[-1]["state"]) == ("accepted_by_axiowl", "replied")
        assert (result["provider"], result["identity"]) == (vendor.provider, "provider")
