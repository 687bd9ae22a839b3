"""`axiowl mcp`, as hosts use it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mcp
import pytest
from mcp.client.stdio import StdioServerParameters

from tests.rig import programs
from tests.rig.home import AXIOWL
from tests.rig.mcp_host import McpHost
from tests.rig.model import reply_arguments

TOOLS = {
    "send_message",
    "ask",
    "get_send_status",
    "read_inbox",
    "list_agents",
    "create_agent",
    "rename_agent",
    "whoami",
}


def session(home, puppets, name, **state):
    return McpHost(home, meta={"puppet": puppets.set(name, **{"mode": "busy"} | state)})


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_sdk_client_calls_every_tool_and_outlives_the_broker(home, mode):
    server = StdioServerParameters(command=AXIOWL[0], args=[*AXIOWL[1:], "mcp", "--as", "me"], env=home.env)
    async with mcp.Client(server, mode=mode) as client:

        async def call(tool, **arguments):
            return (await client.call_tool(f"axiowl_{tool}", arguments)).structured_content

        assert {tool.name for tool in (await client.list_tools()).tools} == {f"axiowl_{name}" for name in TOOLS}
        assert "axiowl_create_agent" in client.instructions
        assert (await call("create_agent", provider="mailbox", name="peer", body="hi"))["state"] == "enrolled"
        assert (await call("rename_agent", to="peer", name="friend"))["display_name"] == "friend"
        home.kill_broker()
        sent = await call("send_message", to="me", body="é🦉" * 100_000)
        home.run("broker", "stop")
        assert (await call("read_inbox"))["messages"][0]["body"] == "é🦉" * 100_000
        assert (await call("get_send_status", message_ids=[sent["message_id"]]))["messages"][0]["state"] == "seen"
        assert len((await call("ask", to=["friend"], body="q", wait_seconds=0))["pending"]) == 1
        assert [row["address"] for row in (await call("list_agents", query="FRI"))["agents"]] == ["friend"]
        assert (await call("whoami"))["identity"] == "claimed"
        failure = await client.call_tool("axiowl_send_message", {"to": "nobody", "body": "x"})
        assert failure.is_error and "target_not_found" in failure.content[0].text
        assert (await call("send_message", to="me"))["error"]["code"] == "bad_request"


@pytest.mark.needs("mcp-inspector")
@pytest.mark.parametrize("era", [[], ["--protocol-era", "modern"]], ids=["handshake", "modern"])
def test_the_inspector_lists_and_calls_the_tools(home, era):
    inspector = programs.locate("mcp-inspector")
    server = home.path / "server"
    server.write_text(f"#!/bin/sh\nexec {' '.join(AXIOWL)} --home {home.root} mcp --as inspector\n")
    server.chmod(0o700)

    def inspect(*words):
        env = home.env | {"PATH": f"{inspector.parent}:{home.env['PATH']}"}
        done = subprocess.run([inspector, "--cli", server, *era, "--method", *words], env=env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert len(inspect("tools/list")["tools"]) == len(TOOLS)
    inspect("tools/call", "--tool-name", "axiowl_send_message", "--tool-arg", "to=mailbox", "--tool-arg", "body=hi")
    assert home.json("inbox")["from"] == "inspector"


def test_fifty_sessions_send_at_once_each_as_itself(home):
    def send(number):
        host = McpHost(home, meta={"threadId": f"thread-{number}"})
        receipts = [host.call("send_message", to="mailbox", body=f"thread-{number}") for _ in range(4)]
        host.close()
        return receipts

    with ThreadPoolExecutor(50) as pool:
        assert all(len(receipts) == 4 for receipts in pool.map(send, range(50)))
    mail = home.lines("inbox")
    assert len(mail) == 200 and len({each["from_session_id"] for each in mail}) == 50
    assert all((each["from_session_id"], each["identity"]) == (each["body"], "provider") for each in mail)


def test_a_session_is_only_ever_itself(home, puppets):
    nameless = McpHost(home)
    assert nameless.call("send_message", to="mailbox", body="x")["error"]["code"] == "sender_unresolved"
    owner, other = session(home, puppets, "owner"), session(home, puppets, "other")
    secret = home.send("owner", "for the owner")
    posing = {"from": "owner", "sender": "owner", "axiowl_session": "owner", "mailbox": "owner"}
    assert other.call("read_inbox", **posing)["messages"] == []
    assert other.call("get_send_status", message_ids=[secret])["error"]["code"] == "message_not_found"
    assert other.call("send_message", to="mailbox", body="x", receipt_for=secret, **posing)["from"] == "other"
    home.run("reply", secret, "--body", "claimed, so it proves nothing")
    assert home.json("status", secret)["state"] == "accepted_by_axiowl"
    (mail,) = owner.call("read_inbox")["messages"]
    owner.call("send_message", **reply_arguments(mail["text"]))
    assert home.json("status", secret)["state"] == "replied"
    puppets.set("owner", mode="ok")
    home.reaches(later := home.send("owner", "pushed"), "seen")
    assert puppets.handed("owner") == [later]


def test_an_ask_returns_before_the_hosts_timeout_and_is_resumed(home, puppets, owl):
    host = session(home, puppets, "asker", mode="ok")
    (question,) = host.call("ask", to=["mailbox"], body="slow?", wait_seconds=3600)["pending"]
    host.begin("get_send_status", message_ids=[question], wait_seconds=2)
    host.write({"id": "ping", "method": "ping"})
    assert host.read()["id"] == "ping"
    owl.reply(question, "at last")
    if (result := host.result())["pending"]:
        result = host.call("get_send_status", message_ids=[question])
    assert result["messages"][0]["reply"]["body"] == "at last" and result["pending"] == []
    home.reaches(result["messages"][0]["reply_id"], "seen")
    assert [line["event"] for line in home.evidence()].count("accepted_by_axiowl") == 2


def test_a_wait_ends_early_for_a_question_and_an_open_ask_is_not_asked_twice(home, owl):
    host = McpHost(home, "--as", "me")
    host.begin("ask", to=["mailbox"], body="mine", wait_seconds=50)
    (question,) = owl.inbox(wait=30)
    home.reaches(question.message_id, "seen")
    home.kill_broker()
    theirs = owl.send("me", "yours first")
    result = host.result()
    assert result["pending"] == [question.message_id] and owl.inbox() == []
    assert [mail["message_id"] for mail in result["questions_for_you"]] == [theirs.message_id]


def test_a_cancelled_wait_takes_no_mail_and_bad_lines_harm_nothing(home, owl):
    host = McpHost(home, "--as", "me")
    waiting = host.begin("read_inbox", wait_seconds=50)
    host.write({"method": "notifications/cancelled", "params": {"requestId": waiting}})
    host.process.stdin.write(b"not json\n" + b"[" * 100_000 + b"\n" + b"x" * 40_000_000 + b"\n")
    host.process.stdin.flush()
    while "frame_too_large" not in host.read()["error"]["message"]:
        pass
    owl.send("me", "still here")
    assert [mail["body"] for mail in host.call("read_inbox", wait_seconds=30)["messages"]] == ["still here"]


def test_a_long_list_gives_a_short_answer(home):
    home.run("status")
    with (home.root / "registry" / "agents.tsv").open("a") as registry:
        registry.writelines(f"box{n}\t\tmailbox\tid{n}\n" for n in range(5000))
    result = McpHost(home).call("list_agents")
    assert result["total"] == 5001 and len(json.dumps(result)) < 10_000
    assert len(home.lines("list", "agents")) == 5001


def test_the_pipe_waits_after_a_stop(home):
    host = McpHost(home, "--as", "me")
    assert home.json("broker", "stop") == {"stopped": True}
    assert home.json("broker", "stop") == {"stopped": False}
    assert host.call("whoami")["display_name"] == "me"


def test_the_per_call_processes_stay_light(home):
    home.run("status")
    for words in (["send", "--to", "mailbox", "--body", "x"], ["mcp"], ["hook", "mailbox", "event"]):
        command = [sys.executable, "-X", "importtime", "-c", "from axiowl.__main__ import main; main()", *words]
        done = subprocess.run(command, input=b"", capture_output=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
        assert "axiowl.client.dial" in imported
        assert not imported & {"asyncio", "json", "orjson", "socket", "subprocess", "typer", "mcp"}
