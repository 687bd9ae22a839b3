"""`axiowl setup` on real edges' steps. Each vendor's own tests show that its program accepts what is written."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.rig import stand_ins

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")

THEIR_HOOKS = (
    b'{\r\n\t"version": 1,\r\n\t"hooks": {\r\n\t\t"stop": [\r\n'
    b'\t\t\t{ "command": "other-tool" }, // keep me\r\n\t\t],\r\n\t},\r\n}'
)
THEIR_SETTINGS = b'{"env": {"TOKEN": "TOP-SECRET"}, "permissions": {"allow": ["mcp__axiowl__axiowl_whoami"]}}\n'


@pytest.fixture
def hooks(home):
    """Claude Code and Cursor are installed, and each has settings of the user's."""
    for name in ("claude", "cursor-agent"):
        stand_ins.install(home, name)
    for name, data in {".cursor/hooks.json": THEIR_HOOKS, ".claude/settings.json": THEIR_SETTINGS}.items():
        (home.path / name).parent.mkdir()
        (home.path / name).write_bytes(data)
    return home.path / ".cursor" / "hooks.json"


def contents(home):
    """Everything in the home but the state root."""
    paths = [path for path in home.path.rglob("*") if not path.is_relative_to(home.root)]
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def stamps(home):
    return {path: path.stat().st_mtime_ns for path in home.path.rglob("*") if path.is_file() and path.name != "lock"}


def setup(home, *words, **options):
    return {report["providers"][0]: report for report in home.lines("setup", *words, **options)}


def test_twice_then_remove(home, hooks):
    began = contents(home)
    planned = setup(home, "--dry-run")
    assert contents(home) == began and not home.root.exists()
    assert [planned[name]["state"] for name in ("claude_code_cli", "codex")] == ["planned", "not_installed"]

    done = setup(home, "--yes")
    for name in ("claude_code_cli", "cursor"):
        assert done[name]["state"] == "changed" and done[name]["changes"] == planned[name]["changes"]
        assert done[name]["restart"]
    assert not (home.root / "outbox.db").exists(), "setup started a broker"
    server = json.loads((home.path / ".claude.json").read_text())["mcpServers"]["axiowl"]
    assert server["args"][-3:] == ["--home", str(home.root), "mcp"]
    allowed = json.loads((home.path / ".claude" / "settings.json").read_text())["permissions"]["allow"]
    assert len(allowed) == len(set(allowed)) == 6 and not any("create" in rule or "*" in rule for rule in allowed)
    (backup,) = map(Path, done["claude_code_cli"]["backups"])
    assert backup.read_bytes() == THEIR_SETTINGS and backup.is_relative_to(home.root)
    assert not any(path.stat().st_mode & 0o077 for path in (backup, backup.parent, home.root))

    before = stamps(home)
    again = home.run("setup").stdout  # with nothing to change there is nothing to ask
    assert stamps(home) == before and "claude_code_cli: already set up" in again and "estart" not in again
    text = hooks.read_bytes()
    assert text.count(b"hook cursor stop") == 1 and b'"other-tool" }, // keep me\r\n' in text
    assert b"\n" not in text.replace(b"\r\n", b"")

    wired = contents(home)
    assert "- the MCP server entry" in home.run("setup", "--remove", "--dry-run").stdout and contents(home) == wired
    claude = home.path / "bin" / "claude"
    claude.chmod(0o644)  # uninstalled since
    assert setup(home, "--remove", "--yes")["claude_code_cli"]["state"] == "changed"
    assert contents(home) == began
    assert "cursor_cli: nothing to remove" in home.run("setup", "--remove").stdout


def test_a_file_that_cannot_be_parsed_stops_only_its_own_provider(home, hooks):
    settings = home.path / ".claude" / "settings.json"
    settings.write_bytes(broken := THEIR_SETTINGS.replace(b'"},', b'"\n"x"'))
    done = home.run("setup", "--yes", status=2)
    assert f"{settings}, line 2" in done.stdout and "claude_code_cli: left as it was" in done.stdout
    assert "TOP-SECRET" not in done.stdout + done.stderr
    assert settings.read_bytes() == broken and not (home.path / ".claude.json").exists()
    assert b"hook cursor stop" in hooks.read_bytes()

    # Removal does what it can, and the rest once the file is mended.
    settings.write_bytes(THEIR_SETTINGS)
    home.run("setup", "--yes")
    wired = settings.read_bytes()
    settings.write_bytes(wired + b"oops")
    (problem,) = setup(home, "--remove", "--yes", status=2)["claude_code_cli"]["problems"]
    assert problem["code"] == "bad_file" and hooks.read_bytes() == THEIR_HOOKS
    assert not (home.path / ".claude.json").exists()
    settings.write_bytes(wired)
    home.run("setup", "--remove", "--yes")
    assert settings.read_bytes() == THEIR_SETTINGS


def test_refusals_change_nothing(home, hooks):
    began = contents(home)
    error = home.json("setup", stdin="y\n", status=2)["error"]
    assert "no terminal" in error["message"] and "--yes" in error["hint"]
    assert home.json("setup", "cursor", "nonesuch", "--yes", status=3)["error"]["code"] == "unknown_provider"
    (problem,) = home.json("setup", "codex_cli", "--yes", status=2)["problems"]
    assert "not installed" in problem["message"]
    assert contents(home) == began


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 0), (b"\n", 1), (None, 130)])
def test_it_shows_the_plan_and_asks(home, hooks, answer, status):
    keyboard, terminal = os.openpty()
    with home.start("setup", "cursor_cli", stdin=terminal) as asking, open(keyboard, "wb", buffering=0) as keys:
        shown = b""
        while not shown.endswith(b"[y/N] "):
            shown += (more := asking.stderr.read1())
            assert more, shown
        assert bytes(hooks) in shown and b"+ the stop hook" in shown and hooks.read_bytes() == THEIR_HOOKS
        if answer:
            keys.write(answer)
        else:
            asking.send_signal(signal.SIGINT)
        assert asking.wait(60) == status
    os.close(terminal)
    assert (hooks.read_bytes() != THEIR_HOOKS) == (status == 0)
    assert not (home.path / ".claude.json").exists()


def test_the_vendors_own_home_is_used_and_recorded_without_keys(home, hooks):
    elsewhere = home.path / "elsewhere"
    env = {"CLAUDE_CONFIG_DIR": str(elsewhere), "ANTHROPIC_API_KEY": "TOP-SECRET"}
    home.run("setup", "claude_code_cli", "--yes", env=env)
    assert (elsewhere / ".claude.json").exists() and not (home.path / ".claude.json").exists()
    recorded = (home.root / "setup" / "installs.json").read_text()
    assert str(elsewhere) in recorded and "TOP-SECRET" not in recorded

    home.run("setup", "claude_code_cli", "--yes")
    home.run("setup", "--remove", "--yes")  # from a shell that lacks the variable
    assert not elsewhere.exists() and not (home.path / ".claude.json").exists()
