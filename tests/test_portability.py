"""What Windows does differently. These run on every OS; scripts/wine.py runs them with a Windows Python."""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest

from axiowl.host import children, files
from tests.rig.home import AXIOWL, has_ended, until
from tests.rig.scripted import Scripted
from tests.rig.vendors import fake_cursor

WINDOWS = os.name == "nt"
HOSTILE = "".join(
    f'line {n}: "a b" \\" %PATH% !HOME! $HOME ^ é🦉 " & echo x > ran & " `echo x > ran`\r\n' for n in range(250)
)


def test_the_default_state_root(home):
    del home.env["AXIOWL_HOME"]
    expected = home.path / ("AppData/Local/AxiOwl" if WINDOWS else ".axiowl")
    home.send("mailbox", "x")
    assert (expected / "outbox.db").exists()
    home.env.pop("LOCALAPPDATA", None)  # a host may trim its servers' environment
    assert home.json("inbox")["body"] == "x"


def test_the_tcp_endpoint_serves_only_its_owner_and_the_lock_dies_with_its_broker(home):
    home.run("config", "set", "broker.tcp", str(not WINDOWS).lower())
    home.send("mailbox", "kept")
    port = int(home.json("status")["endpoint"].removeprefix("tcp://127.0.0.1:"))
    with socket.create_connection(("127.0.0.1", port), 30) as stranger, contextlib.suppress(ConnectionResetError):
        stranger.sendall(b"0" * 64 + b"\n")
        assert stranger.recv(1) == b""
    assert "broker_running" in home.run("broker", "run", status=1).stderr
    home.kill_broker()
    assert home.json("inbox")["body"] == "kept"
    assert home.json("broker", "stop") == {"stopped": True} and not (home.root / "run" / "endpoint").exists()


def test_a_file_is_replaced_although_a_reader_has_it_open(home):
    path = home.project / "file"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        threading.Timer(0.2, reader.close).start()
        written = files.replace(path, b"new")
    assert (path.read_bytes(), files.stamp(path), os.listdir(home.project)) == (b"new", written, ["file"])


def test_text_is_untouched_by_code_pages_line_ends_and_expansion(home):
    home.env |= {"LANG": "C", "PYTHONCOERCECLOCALE": "0", "SECRET": "leaked"}
    (home.project / "a.txt").touch()
    arguments = ["%SECRET%", "$SECRET", "*", "~", 'é🦉 "a b" \\" & c\\']
    home.run("create", "--provider", "mailbox", "--name", "Zoë 🦉")
    for body in arguments:
        home.run("send", "--to", "Zoë 🦉", "--body", body)  # parsed in the broker
        home.run("ask", "--to", "Zoë 🦉", "--body", body, "--timeout", "0", status=5)  # and in its own process
    home.send("Zoë 🦉", piped := "é🦉\r\n\x1a\n")
    assert "é🦉" in home.run("inbox", "--as", "Zoë 🦉", "--peek").stdout
    bodies = [mail["body"] for mail in home.lines("inbox", "--as", "Zoë 🦉")]
    assert bodies == [*(body for body in arguments for _ in range(2)), piped]


def test_a_reader_that_goes_away_is_no_error(home):
    home.send("mailbox", "x" * 900_000)
    with home.start("inbox") as command:
        command.stdout.read(1)
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 141)


def test_a_message_passes_a_vendors_shim_whole_and_none_of_it_runs(home):
    script = """
consoles = []
if os.name == "nt":
    import ctypes
    kernel, pids = ctypes.windll.kernel32, (ctypes.c_ulong * 64)()
    count = kernel.GetConsoleProcessList(pids, 64)
    consoles = [bool(ctypes.windll.user32.IsWindowVisible(kernel.GetConsoleWindow())), *pids[:count]]
record(text=sys.stdin.buffer.read().decode(), window=any(consoles[:1]), console=consoles[1:])
print(json.dumps({"session_id": sys.argv[-1]}))
"""
    vendor, chat = Scripted(home, "cursor-agent", script), str(uuid.uuid4())
    fake_cursor.make_cli_chat(home.path, home.project, chat, "closed chat", 1)
    assert len(HOSTILE) > 20_000
    home.send("closed chat", HOSTILE)
    (run,) = until(vendor.runs, 120)
    assert HOSTILE in run["text"] and run["arguments"][-2:] == ["--resume", chat]
    assert not list(home.path.rglob("ran"))
    assert not run["window"] and os.getpid() not in run["console"]


@pytest.mark.anyio
async def test_an_argument_reaches_a_shim_as_it_is_or_not_at_all(home):
    shim = Scripted(home, "vendor", "record()")
    plain = ["a & echo x > ran", "b&c|d^e<f>(g)", "--name=h,i;j", "", "C:\\two words\\", "é"]
    await children.run([str(shim.path), *plain], env=home.env, cwd=str(home.project), timeout=60)
    risky = ["%PATH%", '" & echo x > ran & "', "a\necho x > ran", "!PATH!"]
    for word in risky:
        with pytest.raises(OSError, match="batch file") if WINDOWS else contextlib.nullcontext():
            await children.run([str(shim.path), word], env=home.env, cwd=str(home.project), timeout=60)
    assert [run["arguments"] for run in shim.runs()] == [plain, *([word] for word in risky if not WINDOWS)]
    assert os.listdir(home.project) == []


@pytest.mark.anyio
async def test_a_programs_whole_tree_ends_with_it(home):
    script = """
import subprocess
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
sys.stdin.read()
"""
    async with children.child([str(Scripted(home, "vendor", script).path)], env=home.env) as process:
        last = psutil.Process(int(await process.stdout.receive()))
        family = children.ancestors(last.pid)
        tree = [last, *family[: family.index(psutil.Process())]]
    assert len(tree) >= 3 and not any(map(children.runs, tree))


@pytest.mark.parametrize("command", [AXIOWL, [sys.executable, "-m", "axiowl"]], ids=["launcher", "module"])
def test_the_mcp_pipe_ends_with_its_host_and_the_broker_is_not_the_hosts(home, command):
    """The host's other children keep the server's input open: here, this test does."""
    script = "import subprocess, sys; subprocess.run(sys.argv[1:], stdin=0, stdout=1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys._base_executable, "-c", script, *command, "mcp"], **pipes) as host:
        host.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
        host.stdin.flush()
        assert json.loads(host.stdout.readline())["id"] == 1
        pid, servers = home.json("status")["broker_pid"], psutil.Process(host.pid).children(recursive=True)
        assert servers and pid not in [each.pid for each in servers]
        host.kill()
        until(lambda: all(map(has_ended, servers)))
    assert home.json("status")["broker_pid"] == pid


@pytest.mark.anyio
async def test_claude_codes_inbox_is_a_named_pipe_with_a_token_on_windows(home):
    """A fake of the inbox, from Claude Code's docs and public clients."""
    loop, received = asyncio.get_running_loop(), asyncio.Queue()

    async def take(reader, writer):
        received.put_nowait(await reader.read())
        writer.close()

    def protocol():
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), take)

    if WINDOWS:
        (server,) = await loop.start_serving_pipe(protocol, inbox := rf"\\.\pipe\LOCAL\cc-msg-{uuid.uuid4().hex}")
    else:
        server = await loop.create_unix_server(protocol, inbox := str(home.path / "run" / "inbox"))
    session, sessions = str(uuid.uuid4()), home.path / ".claude" / "sessions"
    sessions.mkdir(parents=True)
    listing = {"pid": os.getpid(), "sessionId": session, "name": "open", "status": "idle", "cwd": str(home.project)}
    listing |= {"messagingSocketPath": inbox, "peerProtocol": 1, "startedAt": int(time.time() * 1000)}
    if sys.platform == "linux":
        with open("/proc/self/stat") as stat:
            listing["procStart"] = stat.read().rpartition(")")[2].split()[19]
    (sessions / f"{os.getpid()}.json").write_text(json.dumps(listing))
    digest = hashlib.sha256(inbox.lower().encode()).hexdigest()
    (sessions / f"{os.getpid()}.{digest}.key").write_text('{"peerToken": "dummy"}')
    with contextlib.closing(server):
        await asyncio.to_thread(home.send, "open", HOSTILE * 10)
        *first, frame = map(json.loads, (await asyncio.wait_for(received.get(), 120)).split(b"\n")[:-1])
    assert first == [{"type": "auth", "token": "dummy"}] * WINDOWS
    assert frame["session_id"] == session and HOSTILE * 10 in frame["message"]["content"]
