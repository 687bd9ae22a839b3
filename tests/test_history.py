"""trace and log, and the reader beneath them."""

import contextlib
import json
import re

import pytest

from axiowl.evidence import reader, timeline
from axiowl.evidence.logfile import LogFile, seq_of
from axiowl.evidence.search import Search
from axiowl.model import iso, new_id
from tests.rig import sshd as ssh
from tests.rig.examples import examples
from tests.rig.home import until

HOSTILE = "[red]a;b#1:<img src=x>%%{init}%%$$x$$"


def events(traced):
    return [stage["event"] for stage in traced["stages"]]


def rotate(home, owl):
    """With a small `retention.log_bytes`, every sync rotates. Returns the id of a message in the rotated file."""
    receipt = owl.send("mailbox", "filler")
    last = owl.call("log", name="delivery")["last"]
    until(lambda: any(seq >= last for seq, _ in LogFile(home.root / "logs" / "delivery.jsonl").rotated()))
    return receipt.message_id


def test_a_trace_runs_from_acceptance_to_the_reading_of_the_reply(home, owl):
    owl.create("mailbox", "the reviewer")
    question = owl.send("the reviewer", "secret question", run_id="r").message_id
    assert "`axiowl inbox --as 'the reviewer'`" in home.json("trace", question)["next_step"]
    reply = owl.reply(owl.inbox("the reviewer")[0], "secret answer").message_id
    owl.inbox()
    asked, answered = home.lines("trace", f" {question.upper()} ")
    assert events(asked) == ["accepted_by_axiowl", "handoff_started", "accepted_by_provider", "seen", "replied"]
    assert (answered["message_id"], events(answered)[-1], asked["next_step"]) == (reply, "seen", None)
    logged = [line for line in home.evidence() if line["message_id"] in (question, reply)]
    text = home.run("trace", question).stdout
    shown = re.findall(r"^(\S+Z) +\+\d+\.\d{3}s  #\d (\w+)", text, re.MULTILINE)
    assert shown == [(line["at"], line["event"]) for line in logged] and "secret" not in text
    assert [each["message_id"] for each in home.lines("trace", "--run", "r")] == [question, reply]

    home.run("send", "--to", "nobody", "--body", "x", "--run-id", "r", status=3)
    refused = home.json("trace", home.json("log", "--state", "refused", "--run", "r")["message_id"])
    assert (refused["state"], events(refused)) == ("refused", ["refused"]) and "nobody" in refused["reason"]
    assert "target_not_found" in home.run("trace", refused["message_id"]).stdout
    assert "p1-xp2" in home.run("trace", refused["message_id"], "--mermaid").stdout
    for words in ([new_id()], [""], ["--run", "other"]):
        assert home.json("trace", *words, status=2)["error"]["code"] == "message_not_found"
    for words in ([], [question, "--run", "r"], [question, "--mermaid"]):
        assert home.json("trace", *words, status=2)["error"]["code"] == "bad_request"


def test_a_stuck_message_gets_the_step_that_frees_it(home, puppets, owl):
    home.run("config", "set", "delivery.confirm_within", "0.1")
    for mode, state, command in (
        ("busy", None, "cancel"),
        ("hold", "held", "release"),
        ("swallow", "uncertain", "retry"),
    ):
        message_id = owl.send(puppets.set(mode, mode=mode), "x").message_id
        until(lambda: owl.status(message_id).state == state or "busy" in owl.status(message_id).reason)  # noqa: B023
        assert f"`axiowl {command} {message_id}`" in home.run("trace", message_id).stdout.rpartition("Next: ")[2]
        home.run(command, message_id)


def test_a_long_run_is_paged_and_other_peoples_text_stays_inert(home, owl):
    run = f"{HOSTILE}\n\x1b[2J\u202e"
    owl.create("mailbox", HOSTILE)
    sent = owl.send_many({"to": HOSTILE, "body": f"{n}\n     9  forged\x1b[2J", "run_id": run} for n in range(230))
    assert [each["message_id"] for each in home.lines("trace", "--run", run)] == [each.message_id for each in sent]
    cut = home.run("trace", "--run", run, "--limit", "2", "--mermaid")
    assert "goes on" in cut.stderr and len(cut.stdout.splitlines()) == 5
    label = cut.stdout.splitlines()[2].removeprefix("    participant p2 as ")
    assert re.fullmatch(r"(\w|\s|#\d+;)+", label) and re.sub(r"#(\d+);", lambda c: chr(int(c[1])), label) == HOSTILE
    for words in (("trace", "--run", run), ("log",), ("log", "--bodies"), ("log", "--bodies", "--json")):
        text = home.run(*words).stdout
        assert HOSTILE in text and not re.search("[\x1b\u202e]|^ +9  forged", text, re.MULTILINE)
    assert len(home.run("log").stdout.splitlines()) == 50


def test_log_filters(home, owl):
    for name in ("Ann", "bob"):
        owl.create("mailbox", name)
    home.run("registry", "alias", "Ann", "boss")
    first = owl.send("Ann", "one " * 200_000, run_id="r1").message_id
    home.run("log")
    second = owl.send("bob", "two", sender="Ann", run_id="r10").message_id
    large = [owl.send("bob", "three " * 150_000).message_id for _ in range(3)]
    owl.cancel(second)

    def ids(*flags):
        return list(dict.fromkeys(line["message_id"] for line in home.lines("log", *flags)))

    everything = home.lines("log")
    assert everything == home.evidence() == home.lines("log", "--since", "1h")
    assert ids("--agent", "ANN") == ids("--agent", "boss") == [first, second]
    assert ids("--run", "r1") == [first] and ids("--agent", "bob", "--state", "cancelled") == [second]
    assert ids("--state", "cancelled", "--state", "accepted_by_provider", "-n", "2") == [large[-1], second]
    assert ids("--until", everything[0]["at"]) == [first] and not ids("--until", "1h")
    assert home.lines("log", "--since", everything[3]["at"].rstrip("Z")) == everything[3:]
    assert home.lines("log", "--after", everything[4]["seq"]) == everything[5:]
    bodies = [line["body"] for line in home.lines("log", "--bodies") if "body" in line]
    assert bodies == ["one " * 200_000, "two", *["three " * 150_000] * 3]
    assert [line["event"] for line in home.lines("log", "--log", "events", "--agent", "boss")] == ["alias_added"]
    assert "display_name=bob" in home.run("log", "--log", "create-lifecycle", "--agent", "bob").stdout
    for flags in ("--state red", "--since soon", "--since 1h --until 2h", "--after 999", "-f --until 1m", "--log x"):
        assert home.json("log", *flags.split(), status=2)["error"]["code"] == "bad_request"


def test_following_has_no_gap_or_repeat_across_rotation_and_a_killed_broker(home, owl):
    home.run("config", "set", "retention.log_bytes", "1")
    home.run("config", "set", "retention.log_files", "1000")
    oldest = rotate(home, owl)
    with home.start("log", "--follow", "--after", "2", "--json") as follower:
        try:
            seqs = [json.loads(follower.stdout.readline())["seq"]]
            for step in range(4):
                owl.send_many({"to": "mailbox", "body": "x"} for _ in range(20))
                home.kill_broker() if step == 1 else rotate(home, owl)
            last = owl.call("log", name="delivery")["last"]
            while seqs[-1] < last:
                seqs.append(json.loads(follower.stdout.readline())["seq"])
        finally:
            follower.kill()
        assert seqs == list(range(3, last + 1)) and not follower.stderr.read()
    owl.cancel(oldest)
    assert events(home.json("trace", oldest))[::3] == ["accepted_by_axiowl", "cancelled"]

    home.run("config", "set", "retention.log_files", "3")
    rotate(home, owl)
    until(lambda: len(list((home.root / "logs").glob("delivery.*.jsonl"))) == 3)
    assert events(home.json("trace", oldest)) == [*["rotated_away"] * 3, "cancelled"]
    assert "3 of its lines have been rotated away" in home.run("trace", oldest).stdout
    rest = home.run("log", "--after", "2", "--json")
    assert f"Lines 3 to {seq_of(rest.stdout.encode()) - 1} have been rotated away" in rest.stderr
    assert "rotated away" in home.run("log", "--since", "1h").stderr


def write_log(path, seqs, end=b""):
    line = b'{"seq":%d,"at":"2027-01-01T00:00:00.000Z","event":"e","pad":"%b"}\n'
    path.write_bytes(b"".join(line % (seq, b"x" * (seq * 7 % 300)) + b"junk\n" * (seq % 97 == 0) for seq in seqs) + end)


def test_the_reader_passes_over_damage_and_survives_a_rotation_under_it(tmp_path):
    log = LogFile(tmp_path / "delivery.jsonl")
    write_log(log.rotated_name(3000), range(1000, 3001))
    write_log(log.path, range(3001, 6001), end=b'{"seq":6001,"at":')
    for seq in (0, 999, 1000, 1067, 2999, 3000, 3001, 5999, 6000):
        assert list(map(seq_of, reader.lines_after(log, seq))) == list(range(max(seq + 1, 1000), 6001))
    assert list(map(seq_of, reader.lines_back(log))) == list(range(6000, 999, -1))
    assert list(map(seq_of, reader.lines_back(log, last=2500))) == list(range(2500, 999, -1))
    assert list(reader.find(log, [6001, 6000, 3001, 3000, 1000, 5])) == [1000, 3000, 3001, 6000]
    lines = reader.lines_after(log, 2000)
    assert seq_of(next(lines)) == 2001
    log.path.rename(log.rotated_name(6000))
    assert list(map(seq_of, lines)) == list(range(2002, 6001))


def test_finding_a_line_reads_a_few_of_them_however_long_the_log(tmp_path, monkeypatch):
    log, read = LogFile(tmp_path / "delivery.jsonl"), []
    write_log(log.path, range(1, 100_001))
    monkeypatch.setattr(reader, "seq_of", lambda line: read.append(line) or seq_of(line))
    assert list(reader.find(log, [7, 50_000, 99_999])) == [7, 50_000, 99_999]
    assert len(read) < 200


def test_a_search_by_time_is_exact_though_the_clock_was_set_back(tmp_path):
    log, times = LogFile(tmp_path / "events.jsonl"), {seq: seq * 10 - 200 * (seq > 500) for seq in range(1, 1001)}
    log.path.write_text("".join(f'{{"seq":{seq},"at":"{iso(at)}","event":"e"}}\n' for seq, at in times.items()))
    for since, latest in ((4900, 4950), (0, 10), (2000, 7000), (9800, 99_999), (99_000, 99_999)):
        search, gaps = Search(since=since, until=latest), []
        start, end = search.start(log, 1000), search.end(log, 1000)
        found = list(search.between(log, start, end, lambda *gap: gaps.append(gap)))  # noqa: B023
        assert [line["seq"] for line in found] == [seq for seq, at in times.items() if since <= at <= latest]
        assert search.tail(log, end, 3) == found[-3:] and not gaps


@pytest.mark.parametrize("began_here", [True, False])
def test_two_nodes_lines_are_ordered_by_cause_and_not_by_clock(began_here):
    def lines(year, *names):
        states = [{"handoff_started": None}.get(name, name) for name in names]
        return [
            {"seq": 10 * n, "at": year, "event": e, "state": s}
            for n, (e, s) in enumerate(zip(names, states, strict=True), 1)
        ]

    origin = lines("2027", "accepted_by_axiowl", "handoff_started", "accepted_by_axiowl", "seen")
    receiver = lines("1999", "accepted_by_axiowl", "handoff_started", "accepted_by_provider", "seen")
    stages = timeline.merged(*((origin, receiver) if began_here else (receiver, origin)), "far", began_here=began_here)
    assert [stage["at"][0] for stage in stages] == list("22121112")
    assert {stage["at"] for stage in stages if stage["node"] == "far"} == {"1999" if began_here else "2027"}
    assert sorted(stages, key=lambda stage: stage["position"]) == stages


@pytest.mark.needs("sshd")
def test_a_trace_takes_in_the_far_nodes_stages_or_says_that_it_cannot(home, other_home, owl):
    with contextlib.closing(ssh.Sshd(other_home)) as sshd:
        ssh.link(home, sshd)
        question = owl.send("mailbox@front", "x", strict=True).message_id
        other_home.run("inbox")
        home.reaches(question, "seen")
        other_home.run("reply", question, "--body", "y")
        home.reaches(question, "replied")
        asked, answered = home.lines("trace", question)
        order = [(stage["node"], stage["event"]) for stage in asked["stages"]]
        assert order[:3] == [
            ("local", "accepted_by_axiowl"),
            ("local", "handoff_started"),
            ("front", "accepted_by_axiowl"),
        ]
        assert order.index(("front", "seen")) < order.index(("local", "seen")) and not asked["notes"]
        assert [stage["node"] for stage in answered["stages"]][:3] == ["front", "front", "local"]
        from_there = re.findall(r"@laptop +(#\d \w+)", other_home.run("trace", question).stdout)
        assert from_there[0] == "#1 accepted_by_axiowl" and "#1 replied" not in from_there
        assert "as mailbox@front" in home.run("trace", question, "--mermaid").stdout

        many = owl.send_many({"to": "mailbox@front", "body": "x", "run_id": "r"} for _ in range(150))
        home.reaches(many[-1].message_id, "accepted_by_provider")
        assert [each["notes"] for each in home.lines("trace", "--run", "r")] == [[]] * 150
    asked, _ = home.lines("trace", question)
    assert {stage["node"] for stage in asked["stages"]} == {"local"}
    assert "Node front could not be reached" in asked["notes"][0]


@pytest.mark.needs("bash")
def test_the_pages_log_examples_run(home, owl):
    owl.send("mailbox", "the nightly text", run_id="nightly")
    (example,) = examples("docs/operating.md")
    assert "| the nightly text" in example.run(home)
