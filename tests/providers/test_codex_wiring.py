"""Codex's config.toml, its `_meta`, and the route to its daemon that Windows takes."""

import tomllib
import uuid
from types import SimpleNamespace

import anyio
import mcp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from axiowl.providers.codex import threads, waking
from axiowl.providers.codex.servers import Servers
from tests.rig.home import AXIOWL
from tests.rig.vendors.codex import Codex

OTHER_TOOL = '# mine\nnotify = ["other-tool"]\n\n[mcp_servers.other] # theirs\ncommand = "other"\n\n# the end\n'
CONFIGS = {
    "missing": None,
    "another tool's": OTHER_TOOL,
    "from Notepad": "\ufeff" + OTHER_TOOL.replace("\n", "\r\n").rstrip(),
    "inline": 'mcp_servers = {other = {command = "other"}}\n',
}


@pytest.fixture
def config(home):
    """Only the apps' folder is there, with no program, at a place that the user chose."""
    home.env["CODEX_HOME"] = str(home.path / "elsewhere")
    (home.path / "elsewhere").mkdir()
    return home.path / "elsewhere" / "config.toml"


def servers_in(config):
    return tomllib.loads(config.read_text("utf-8-sig"))["mcp_servers"]


@pytest.mark.parametrize("began", CONFIGS.values(), ids=CONFIGS)
def test_setup_twice_then_remove(home, config, began):
    if began:
        config.write_bytes(began.encode())
    home.run("setup", "codex", "--yes")
    once = config.read_bytes()
    home.run("setup", "codex_cli", "--yes")
    assert config.read_bytes() == once
    entry = servers_in(config)["axiowl"]
    assert str(home.root) in entry["args"] and entry["tools"]["axiowl_send_message"] == {"approval_mode": "approve"}
    assert "axiowl_create_agent" not in entry["tools"] and ("other" in servers_in(config)) == bool(began)
    home.run("setup", "codex_cli", "--remove", "--yes")
    assert (config.read_bytes().decode() if config.exists() else None) == began


def test_setup_keeps_later_edits_and_refuses_a_broken_file(home, config):
    config.write_text(OTHER_TOOL)
    home.run("setup", "codex_cli", "--yes")
    later = '\n[mcp_servers.axiowl.tools.axiowl_create_agent]\napproval_mode = "approve"\n\n[tui]\ntheme = "dark"\n'
    config.write_text(config.read_text() + later)
    home.run("setup", "codex_cli", "--yes")
    assert config.read_text().endswith(later)
    # A table of ours that stayed behind with no command would stop Codex from starting.
    home.run("setup", "codex_cli", "--remove", "--yes")
    assert tomllib.loads(config.read_text()) == tomllib.loads(OTHER_TOOL) | {"tui": {"theme": "dark"}}
    assert "# theirs" in config.read_text()

    config.write_text("model = \n")
    refused = home.run("setup", "codex_cli", "--yes", status=None)
    assert refused.returncode and "line 1" in refused.stdout + refused.stderr
    assert config.read_text() == "model = \n"


@pytest.mark.anyio
async def test_identity_comes_from_each_calls_meta(home):
    """With no Codex installed, and a client that does not give Codex's name."""
    one, two = str(uuid.uuid4()), str(uuid.uuid4())
    server = mcp.StdioServerParameters(command=AXIOWL[0], args=[*AXIOWL[1:], "mcp"], env=home.env)
    async with mcp.Client(server) as client:
        for meta, sender in [
            ({"threadId": one}, one),
            ({"threadId": two}, two),
            ({"threadId": two, "sessionId": one}, one),
        ]:
            me = (await client.call_tool("axiowl_whoami", {}, meta=meta)).structured_content
            assert (me["provider"], me["provider_session_id"]) == ("codex_cli", sender)
        assert (await client.call_tool("axiowl_whoami", {"threadId": one}, meta={"threadId": 7})).is_error


@pytest.mark.needs(*Codex.needs)
@pytest.mark.anyio
async def test_the_daemon_through_the_proxy(home, model):
    """The route for Windows, run here on Linux. The terminal was open before `setup`, and still gets the tool."""
    codex = Codex(home, model)
    session = codex.open("early")
    codex.set_up()
    home.reaches(home.send("early", "PING:early"), "replied")

    text = 'line of "quotes", %PATH% & 🦉\r\n' * 20_000
    async with anyio.create_task_group() as tasks:
        host = SimpleNamespace(
            program=lambda: str(codex.program),
            environment=lambda: home.env,
            spawn=tasks.start_soon,
            nudge=lambda *_: None,
        )
        async with Servers(host, lambda: codex.folder, by_proxy=True).use() as server:
            assert (await threads.read(server.rpc, session.id)).status is not threads.Status.UNLOADED
            message = {"threadId": session.id, "clientUserMessageId": "m", "input": [{"type": "text", "text": text}]}
            answer = await server.rpc.call("thread/queue/add", message)
            assert answer["queuedSubmission"]["input"][0]["text"] == text
            assert any("proxy" in process.cmdline() for process in codex.servers())
        tasks.cancel_scope.cancel()
    assert model.sees("%PATH%").text == text


_KEYS = st.sampled_from(["id", "name", "preview", "path", "status", "type", "activeFlags", "sandbox", "approvalPolicy"])


@given(
    st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner))
)
def test_an_answer_of_any_shape_is_read(answer):
    thread = threads.parse(answer)
    assert all(isinstance(text, str) for text in (thread.id, thread.title, thread.folder, thread.rollout))
    assert not waking.is_unrestricted(answer)
