"""Who can reach the broker and its files, and what is never written down."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import axiowl
from tests.rig.home import until
from tests.rig.mcp_host import McpHost

NOBODY = 65534
# It changes user after its imports, since the interpreter may be in a folder that only root can enter.
AS_NOBODY = f"""
import json, os, socket, sys, encodings.idna
from axiowl.__main__ import main
import axiowl.cli.shell, axiowl.client.launch, axiowl.host.files
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
"""
TRY_EVERY_WAY = """
endpoint, *paths = sys.argv[1:]
for path in paths:
    try:
        os.close(os.open(path, os.O_RDONLY))
        print("opened", path)
    except PermissionError:
        pass
hello = json.dumps({"axiowl": 1, "role": "api"}) + "\\n"
for opening in (hello, hello + '{"id":1,"op":"pause"}\\n', "\\n" + hello, "0" * 64 + "\\n"):
    try:
        with socket.socket(socket.AF_INET if endpoint.startswith("tcp:") else socket.AF_UNIX) as link:
            link.connect(("127.0.0.1", int(endpoint.rpartition(":")[2])) if endpoint.startswith("tcp:") else endpoint)
            link.sendall(opening.encode())
            print(link.recv(999).decode(), end="")
    except (PermissionError, ConnectionResetError):
        pass
"""


def as_nobody(home, code, *words):
    command = [sys.executable, "-c", AS_NOBODY + code, *map(str, words)]
    return subprocess.run(command, env=home.env, capture_output=True, text=True, timeout=120)


@pytest.fixture
def long_root(home):
    home.root = home.path.joinpath(*["a long folder é " * 8] * 3, "state")
    home.root.parent.mkdir(parents=True)
    home.env["AXIOWL_HOME"] = str(home.root)
    yield
    home.run("broker", "stop")  # which takes its socket out of /tmp


@pytest.mark.usefixtures("linux_root")
@pytest.mark.parametrize("transport", ["unix", "unix, long path", "tcp"])
def test_another_user_can_neither_read_the_state_nor_talk_to_the_broker(home, request, transport):
    if "long" in transport:
        request.getfixturevalue("long_root")
    home.path.chmod(0o755)
    home.root.mkdir(mode=0o755)
    (home.root / "config.toml").write_text(f"broker.tcp = {str(transport == 'tcp').lower()}")
    home.send("mailbox", "private")
    endpoint = home.json("status")["endpoint"]
    assert endpoint.startswith("tcp:") == (transport == "tcp")
    tried = as_nobody(home, TRY_EVERY_WAY, endpoint, home.path, home.root, *home.root.rglob("*"))
    assert (tried.stdout, tried.stderr) == (f"opened {home.path}\n", "")
    tried = as_nobody(home, "main()", "send", "--to", "mailbox", "--body", "x", "--json")
    assert (tried.returncode, json.loads(tried.stdout)["error"]["code"]) == (1, "broker_unreachable")
    assert [mail["body"] for mail in home.lines("inbox")] == ["private"] and not home.json("status")["paused"]


@pytest.mark.usefixtures("linux_root")
def test_a_sandboxed_shell_is_pointed_to_the_tool_and_makes_no_second_store(home, puppets, owl):
    question = owl.send(puppets.set("s"), "?").message_id
    before = owl.call("status")["broker_pid"], sorted(home.path.rglob("*.db"))
    hide = 'mount -t tmpfs -o ro tmpfs "$AXIOWL_HOME/run" && exec axiowl "$@"'
    for words in (["reply", question, "--body", "!"], ["inbox"]):
        command = ["unshare", "--mount", "sh", "-c", hide, "sh", *words]
        tried = subprocess.run(command, env=home.env, capture_output=True, text=True, timeout=120)
        assert tried.returncode == 1 and "axiowl_send_message" in tried.stderr, tried
    with contextlib.closing(McpHost(home, meta={"puppet": "s"})) as host:
        host.call("send_message", to="mailbox", body="!", receipt_for=question)
    assert owl.status(question).state == "replied"
    assert (owl.call("status")["broker_pid"], sorted(home.path.rglob("*.db"))) == before


def test_a_very_long_state_root_serves_every_interface(home, long_root):
    with contextlib.closing(McpHost(home, "--as", "host")) as host, axiowl.Client(home.root) as owl:
        host.call("send_message", to="mailbox", body="one")
        home.kill_broker()
        home.send("mailbox", "two")
        assert [mail.body for mail in owl.inbox()] == ["one", "two"]
    too_long = home.run("--home", home.root.joinpath(*["x" * 200] * 2), "status", status=1)
    assert "shorter path" in too_long.stderr


def test_a_copy_of_a_state_root_is_a_store_of_its_own(home, owl):
    owl.call("status")
    shutil.copytree(home.root, copy := home.path / "copy", ignore=shutil.ignore_patterns("*.sock", "outbox.db*"))
    home.run("--home", copy, "send", "--to", "mailbox", "--body", "for the copy")
    assert not owl.inbox()


def test_a_listener_on_a_dead_brokers_port_is_told_nothing(home, owl):
    home.run("config", "set", "broker.tcp", "true")
    port = int(home.json("status")["endpoint"].rpartition(":")[2])
    home.kill_broker()
    with socket.socket() as impostor:
        impostor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        until(lambda: _binds(impostor, port), 90)
        impostor.listen()
        with home.start("send", "--to", "mailbox", "--body", "private") as sender:
            link, _ = impostor.accept()
            impostor.close()
            with link, link.makefile("rb") as heard:
                heard.readline()
                link.sendall(b"0" * 64 + b"\n")
                assert heard.read() == b""
            assert sender.wait(60) == 0
    assert len(owl.inbox()) == 1


def _binds(listener, port):
    with contextlib.suppress(OSError):
        return listener.bind(("127.0.0.1", port)) is None


def test_no_body_key_or_token_is_in_a_log_an_error_or_a_processs_arguments(home, puppets):
    body, key, token = "BODY-c4n4ry", "KEY-c4n4ry", "TOKEN-c4n4ry"
    home.env["VENDOR_API_KEY"] = token
    home.run("config", "set", "broker.tcp", "true")
    said = []
    for mode in ("ok", "quoting", "refuse", "hang_up", "drop"):
        said.append(sent := home.json("send", "--to", puppets.set(mode, mode=mode), "--stdin", stdin=body))
        if mode == "quoting":
            until(lambda: "ValueError" in home.json("status", sent["message_id"])["reason"])
    lines = [
        json.dumps({"to": "mailbox", "body": body, "key": key}),
        json.dumps({"to": "mailbox", "body": body + "!", "key": key}),
        json.dumps({"to": "nobody", "body": body, "key": key}),
        json.dumps({"to": "mailbox", "body": [body]}),
        json.dumps({"to": "mailbox", "body": body * 100_000}),
        '{"to": "mailbox", "body": "' + body,
    ]
    said += home.lines("send", "--batch", "-", stdin="\n".join(lines), status=2)
    with contextlib.closing(McpHost(home, meta={"puppet": "ok", "token": token})) as host:
        said.append(host.call("send_message", to="mailbox", body={"text": body}))
        host.write({"method": "notifications/progress", "params": {"progress": body}})
        host.write({"id": None, "method": 1, "params": body})
        number = host.request("tools/call", {"name": [body], "arguments": body})
        until(lambda: said.append(host.read()) or said[-1].get("id") == number)
        said += [process.cmdline() for process in home.processes()]
    secrets = (home.root / "run" / "endpoint").read_text().split("\n")[2:4]
    said += [home.run(*words).stdout for words in (["status"], ["log"], ["trace", sent["message_id"]])]
    home.run("broker", "stop")
    logs = {path.name: path.read_text() for path in Path(home.root, "logs").iterdir()}
    assert "ValueError" in logs["broker.log"] and "refused" in logs["delivery.jsonl"]
    for text in (*logs.values(), *map(str, said)):
        assert not [secret for secret in (body, key, token, *secrets) if secret in text], text
