"""Over-limit input is refused by a broker whose memory is capped, and other callers go on."""

import contextlib
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import axiowl
from axiowl.client.dial import dial
from axiowl.host.paths import StateRoot
from axiowl.model import new_id
from axiowl.wire import MAX_FRAME_BYTES
from tests.rig.home import until
from tests.rig.mcp_host import McpHost

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps and reads memory as Linux does")
MB = 2**20


@pytest.fixture
def capped(owl, broker):
    """Afterwards it is still the same broker, it has never held 300 MB, and it has logged no fault."""
    (process := broker()).rlimit(psutil.RLIMIT_DATA, (800 * MB, 800 * MB))
    yield
    assert broker() == process
    assert int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 < 300 * MB
    assert "MemoryError" not in Path(StateRoot().broker_log).read_text()


def connect(role="api"):
    connection = socket.socket(fileno=dial(StateRoot(), {"role": role}).detach())
    connection.settimeout(60)
    return connection


def refusal_of(data):
    with connect() as connection, connection.makefile("rb") as answers:
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return json.loads(answers.readline())["error"]["code"]


def request(op, number=1, **fields):
    return json.dumps({"id": number, "op": op, **fields}).encode() + b"\n"


def test_frames_that_are_too_long_deep_or_broad_or_are_nonsense(capped, owl):
    many = [new_id() for _ in range(10_001)]
    cases = [
        ("frame_too_large", b"x" * (MAX_FRAME_BYTES + MB)),
        ("frame_too_large", b'{"id":1,"op":"send_many","sends":[' + b"{}," * 10_000_000 + b"{}]}\n"),
        ("frame_too_large", b"[" + b'"ab",' * 6_000_000 + b"0]\n"),
        ("bad_request", b"[" * 500_000 + b"\n"),
        ("bad_request", b'{"id":1,"op":"send","body":"\xff"}\n'),
        ("bad_request", b"\n" * MB),
        ("bad_request", request("send", ids=many, to=["mailbox"] * len(many), body="x")),
        ("bad_request", request("send", ids=many[:1] * 2, to=["mailbox", "other"], body="x")),
        ("bad_request", request("send", ids=many[:1], to=["x" * MB], body="x")),
        ("bad_request", request("statuses", ids=many)),
        ("body_too_large", request("send", ids=many[:1], to=["mailbox"], body="," * 30_000_000)),
    ]
    assert [refusal_of(data) for _, data in cases] == [code for code, _ in cases]
    assert owl.call("status")["counts"]["waiting"] == 0


def test_a_body_at_the_limit_arrives_and_one_byte_more_is_refused_everywhere(capped, home, owl):
    for body in ("\x01" * 1_000_000, '{",' * 333_333 + "x", "é" * 500_000):
        owl.send("mailbox", body)
        with pytest.raises(axiowl.AxiOwlError, match=r"body_too_large.*1,000,000"):
            owl.send("mailbox", body + "x")
        assert [mail.body for mail in owl.inbox()] == [body]
    with contextlib.closing(McpHost(home, "--as", "host")) as host:
        assert host.call("send_message", to="mailbox", body="x" * 1_000_001)["error"]["code"] == "body_too_large"
        host.begin("send_message", to="mailbox", body="x" * MAX_FRAME_BYTES)
        assert "frame_too_large" in host.read()["error"]["message"]
        host.process.stdin.write(b"[" * 500_000 + b"\n" + b"[" + b"{}," * 10_000_000 + b"0]\n")
        number = host.begin("whoami")
        until(lambda: host.read().get("id") == number)
    assert not owl.inbox()


def test_endless_input_is_refused_by_a_capped_command(capped, home, owl):
    def run(feed, words):
        script = f"ulimit -d 400000; {feed} | axiowl send {words} --json"
        done = subprocess.run(["sh", "-c", script], env=home.env, capture_output=True, timeout=120)
        return done.returncode, [json.loads(line).get("error", {}).get("code") for line in done.stdout.splitlines()]

    assert run("yes", "--to mailbox --stdin") == (2, ["body_too_large"])
    assert run("true", "--to mailbox --body-file /dev/zero") == (2, ["body_too_large"])
    good = """echo; echo '{"to": "mailbox", "body": "x"}'"""
    assert run(f"(head -c 500000000 /dev/zero; {good})", "--batch -") == (2, ["frame_too_large", None])
    assert run("true", "--batch /proc/self/mem") == (2, ["bad_file"])  # which opens, and cannot be read


def test_a_client_that_stops_reading_harms_no_one_and_its_mail_comes_back(capped, owl):
    owl.create("mailbox", "big")
    sent = [owl.send("big", "x" * 900_000).message_id for _ in range(20)]
    with connect() as peeker, connect() as taker:
        for connection, peek in ((peeker, True), (taker, False)):
            connection.sendall(
                b"".join(request("inbox", n, mailbox="big", timeout=0, peek=peek, after=0) for n in range(900))
            )
            connection.recv(1)
        with connect() as sender, pytest.raises(TimeoutError):
            sender.settimeout(2)
            for _ in range(1000):  # until the broker stops reading too
                sender.sendall(request("statuses", ids=sent) * 100)
        owl.send("mailbox", "x")
        assert len(owl.inbox()) == 1
    back = []
    until(lambda: back.extend(owl.inbox("big")) or len(back) == len(sent))
    assert sorted(mail.message_id for mail in back) == sorted(sent) and any(mail.redelivered for mail in back)


def test_a_flood_puts_little_ahead_of_another_callers_send(capped, home, owl):
    """Counted in messages committed between its coming and its commit, so the machine's speed is no part of it."""

    def one():
        return {"ids": [new_id()], "to": ["sink"], "body": "x"}

    owl.create("mailbox", "sink")
    singles = b"".join(request("send", n, **one()) for n in range(5000))
    batches = b"".join(request("send_many", n, sends=[one() for _ in range(250)]) for n in range(40))
    for flood, answers in ((singles, 5000), (batches, 40)):
        with connect() as flooder, flooder.makefile("rb") as lines, connect() as other, ThreadPoolExecutor() as pool:
            pool.submit(flooder.sendall, flood)
            assert b'"result"' in lines.readline()
            other.sendall(request("send", **one() | {"to": ["mailbox"]}) + request("status", 2))
            assert all(b'"result"' in lines.readline() for _ in range(answers - 1))
            with other.makefile("rb") as heard:
                results = {frame["id"]: frame["result"] for frame in (json.loads(heard.readline()) for _ in "12")}
        assert owl.inbox()[0].position - results[2]["counts"]["waiting"] < 1000
    assert [mail.message_id for mail in owl.inbox("sink")] == re.findall(r"[-0-9a-f]{36}", (singles + batches).decode())


def test_too_many_connections_are_refused_and_the_broker_can_still_be_stopped(home, owl):
    home.run("config", "set", "broker.max_connections", "20")
    owl.call("status")
    with contextlib.ExitStack() as held:
        for _ in range(19):
            held.enter_context(connect())
        until(lambda: owl.call("status")["counts"]["connections"] == 20)
        assert home.json("send", "--to", "mailbox", "--body", "x", status=6)["error"]["code"] == "too_many_connections"
        owl.send("mailbox", "an open one goes on")
        assert home.json("broker", "stop") == {"stopped": True}
    assert len(home.lines("inbox")) == 1
