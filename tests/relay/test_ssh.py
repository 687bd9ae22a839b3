"""Dialling a real OpenSSH server: keys, the user's ssh config, what can go wrong, and what only a dialler may do."""

import contextlib
import os
import pty
import socket
import subprocess

import pytest

from tests.rig import soak
from tests.rig import sshd as ssh
from tests.rig.home import Home, until
from tests.rig.model import call
from tests.rig.vendors.codex import Codex

pytestmark = pytest.mark.needs("sshd")
STEPS = ["reach", "host key", "login", "remote program", "versions", "far gate"]


def verify(home, *flags):
    return home.json("node", "verify", "--id", "front", *flags, status=None)


def fails(home, step, code, words=""):
    """Verify stops at this step, and the row records why."""
    report = verify(home)
    assert [(each["step"], each["ok"]) for each in report["steps"]] == [
        (name, name != step) for name in STEPS[: STEPS.index(step) + 1]
    ], report
    assert report["error"]["code"] == code and words in report["error"]["message"] and report["error"]["hint"]
    until(lambda: home.json("list", "nodes")["last_error"].startswith(code))
    return report["error"]


@pytest.mark.needs(*Codex.needs)
def test_a_session_asks_a_real_codex_on_the_node(home, other_home, model):
    here, there = Codex(home, model), Codex(other_home, model)
    with contextlib.closing(ssh.Sshd(other_home)) as sshd:
        ssh.link(home, sshd)
        author, reviewer = here.set_up().open("author"), there.set_up().open("reviewer")
        author.prompt(call("axiowl_send_message", to="reviewer@front", body="PING:far"))
        question, answer = model.sees("PING:far"), model.sees("PONG:far")
        assert (question.session, answer.session) == (reviewer.id, author.id)
        assert "Message from author@laptop\n" in question.text and "Message from reviewer@front\n" in answer.text
        assert "Identity: provider" in question.text and "Identity: provider" in answer.text
        asked = next(line["message_id"] for line in home.evidence() if line.get("node_id") == "front")
        status = home.reaches(asked, "replied")
        reply = home.json("status", status["reply_id"])
        assert (reply["from"], reply["from_node"], reply["identity"]) == ("reviewer", "front", "provider")

        # The far commit is all that is claimed while the session is busy, and such mail can still be cancelled.
        reviewer.prompt("BLOCK:busy")
        model.sees("BLOCK:busy")
        waiting = home.send("reviewer@front", "later")
        until(lambda: home.json("status", waiting)["reason"].startswith("committed on node front"))
        assert home.json("status", waiting)["state"] == "accepted_by_axiowl"
        assert home.json("cancel", waiting)["state"] == "cancelled"
        model.open("busy")

        made = home.json("create", "--provider", "codex_cli", "--name", "new@front", "--cwd", other_home.project)
        answer = home.json("ask", "--to", "new@front", "--body", "PING:new", "--timeout", "90")
        assert (answer["reply"]["body"], answer["reply"]["from_session_id"]) == (
            "PONG:new",
            made["provider_session_id"],
        )
        assert not model.turns_with("later")


def test_each_step_that_can_fail_says_so_and_mail_waits(home, other_home, sshd):
    ssh.open_gate(home, "laptop")
    home.run("node", "add", "--id", "front", *sshd.flags())
    home.run(
        "registry", "add-agent", "--name", "op", "--provider", "mailbox", "--session-id", "mailbox", "--node", "front"
    )
    (home.path / ".ssh").mkdir()
    (home.path / ".ssh" / "config").write_text("UserKnownHostsFile none\nStrictHostKeyChecking no\n")
    assert fails(home, "host key", "host_key_unknown")["fingerprint"] == ssh.fingerprint(sshd.host_key)
    assert "Accepted" not in sshd.log()
    assert "host_key_unknown" in home.json("send", "--to", "who@front", "--body", "x", status=3)["error"]["message"]
    waiting = home.send("op@front", "patient")
    assert "host_key_unknown" in home.json("status", waiting)["reason"]

    (home.path / ".ssh" / "config").unlink()
    (home.path / ".ssh" / "known_hosts").write_text(sshd.known_hosts_line())
    fails(home, "far gate", "remote_disabled")
    assert home.json("send", "--to", "op@front", "--body", "no", status=3)["error"]["code"] == "remote_disabled"

    sshd.authorize(ssh.public(ssh.make_key(sshd.folder / "another")))
    fails(home, "login", "login_failed")
    sshd.authorize(ssh.public(sshd.key))

    def command(text):
        home.run("node", "add", "--id", "front", "--command", text)

    command("/nowhere/axiowl")
    fails(home, "remote program", "remote_program_missing", "/nowhere/axiowl")
    command("printf '\\033[1mWelcome!\\n'; axiowl")
    fails(home, "remote program", "unexpected_output", "Welcome!")
    command("""echo '{"type":"hello","protocol":99,"new":1}'; cat >/dev/null # relay-session""")
    fails(home, "versions", "version_mismatch", "protocol 99")
    command("head -c 40000000 /dev/zero; cat >/dev/null # relay-session")
    fails(home, "remote program", "frame_too_large")

    sshd.close()
    fails(home, "reach", "node_unreachable")
    command("axiowl")
    ssh.open_gate(other_home, "box")
    sshd.new_host_keys()
    sshd.start()
    fails(home, "host key", "host_key_changed")
    home.run("node", "add", "--id", "front", "--host-key", ssh.fingerprint(sshd.key))
    fails(home, "host key", "host_key_changed")
    assert other_home.lines("inbox") == []

    # The fingerprint of any of the host's keys will do. What waited all along then arrives, once.
    report = verify(home, "--host-key", ssh.fingerprint(sshd.second_host_key))
    assert report["ok"] and [each["step"] for each in report["steps"]] == STEPS
    row = home.json("list", "nodes")
    assert (row["link"], row["last_error"], row["last_verified_at"]) == ("up", "", report["last_verified_at"])
    assert [each.message_id for each in soak.drain(other_home, "mailbox", 1)] == [waiting]


@pytest.mark.needs("ssh-agent")
def test_ssh_config_agent_and_accepting_a_key(home, other_home, sshd):
    ssh.open_gate(home, "laptop")
    ssh.open_gate(other_home, "box")
    home.run("status")  # a broker that was started with no agent
    locked = ssh.make_key(home.path / "locked")
    agent = {"SSH_AUTH_SOCK": str(home.path / "agent")}
    with subprocess.Popen(["ssh-agent", "-D", "-a", agent["SSH_AUTH_SOCK"]], stdout=subprocess.DEVNULL) as holder:
        try:
            until((home.path / "agent").exists)
            subprocess.run(["ssh-add", "-q", locked], env=home.env | agent, check=True)
            subprocess.run(["ssh-keygen", "-q", "-p", "-P", "", "-N", "a secret", "-f", locked], check=True)
            # The jump host's key may forward and do nothing else, so only the agent's key can run the relay.
            sshd.authorize(f'command="false" {ssh.public(sshd.key)}', ssh.public(locked))
            (home.path / ".ssh").mkdir()
            (home.path / ".ssh" / "known_hosts").write_text(sshd.known_hosts_line())
            (home.path / ".ssh" / "config").write_text(
                f"Host inner\n ProxyJump gate\n HostKeyAlias inner\n IdentityFile {locked}\n"
                f"Host gate\n IdentityFile {sshd.key}\n"
                f"Host *\n HostName 127.0.0.1\n Port {sshd.port}\n User {sshd.user}\n RequestTTY force\n"
            )
            home.run("node", "add", "--id", "front", "--host", "inner", env=agent)

            for typed, status in ((b"n\n", 4), (b"y\n", 0)):
                keyboard, terminal = pty.openpty()
                os.write(keyboard, typed)
                with home.start("node", "verify", "--id", "front", stdin=terminal) as asking:
                    shown = b"".join(asking.communicate(timeout=90)).decode()
                os.close(keyboard), os.close(terminal)
                assert asking.returncode == status and ssh.fingerprint(sshd.host_key) in shown, shown
        finally:
            holder.kill()
    assert ssh.fingerprint(sshd.key) in sshd.log() and ssh.fingerprint(locked) in sshd.log()
    home.reaches(home.send("mailbox@front", "through the jump host"), "accepted_by_provider")


def test_forced_command_create_rename_and_remove(home, other_home, sshd):
    sshd.authorize(f'restrict,command="axiowl relay-session --peer work" {ssh.public(sshd.key)}')
    ssh.link(home, sshd)
    made = home.json("create", "--provider", "mailbox", "--name", "desk@front", "--body", "hello")
    assert (made["state"], made["node_id"]) == ("enrolled", "front")
    assert home.json("rename", "desk@front", "counter")["display_name"] == "counter"
    (mail,) = soak.drain(other_home, "counter", 1)
    assert mail.text.startswith("Message from mailbox@work\n")

    # The node that is dialled knows its caller, by either name, and its mail waits until that calls again.
    row = other_home.json("list", "nodes")
    assert (row["node_id"], row["host"], row["link"]) == ("work", "", "up")
    home.run("broker", "stop")
    other_home.run("broker", "stop")
    replies = [other_home.send(f"mailbox@{name}", name) for name in ("work", "laptop")]
    assert "must dial in" in other_home.json("status", replies[0])["reason"]
    assert [each.body for each in soak.drain(home, "mailbox", 2)] == ["work", "laptop"]

    # One hop: a second node cannot be reached through the first, nor written for.
    with Home() as third, contextlib.closing(ssh.Sshd(third)) as beyond:
        ssh.open_gate(third, "third")
        other_home.run("node", "add", "--id", "third", *beyond.flags(), "--host-key", ssh.fingerprint(beyond.host_key))
        other_home.reaches(other_home.send("mailbox@third", "one hop"), "accepted_by_provider")
        assert (
            home.json("send", "--to", "mailbox@third@front", "--body", "x", status=3)["error"]["code"]
            == "target_not_found"
        )
        assert (
            "one hop"
            in other_home.reaches(other_home.send("mailbox@third", "x", "--from", "mailbox@work"), "failed")["reason"]
        )

    # A row that is disabled by hand drops the link. Removing a node ends its mail.
    crossed = home.send("counter@front", "crossed")
    home.reaches(crossed, "accepted_by_provider")
    nodes = other_home.root / "registry" / "nodes.tsv"
    nodes.write_text(nodes.read_text().replace("\ttrue\t", "\tFALSE\t"))
    until(lambda: "node_disabled" in home.json("list", "nodes")["reason"])
    waiting = home.send("counter@front", "waits")
    home.run("node", "remove", "--id", "front")
    assert [home.json("status", each)["state"] for each in (crossed, waiting)] == ["uncertain", "failed"]
    assert home.lines("list", "nodes") == [] and {row["node_id"] for row in home.lines("list", "agents")} == {"local"}


def test_a_closed_gate_opens_no_connection_and_nothing_falls_back(home, other_home, sshd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        home.run("node", "add", "--id", "front", "--host", "127.0.0.1", "--port", listener.getsockname()[1])
        for words in (["node", "verify", "--id", "front"], ["send", "--to", "anyone@front", "--body", "x"]):
            assert home.json(*words, status=3)["error"]["code"] == "remote_disabled"
        home.run("list", "agents")
        with pytest.raises(BlockingIOError):
            listener.accept()

    # Both machines have the same host name here, as two fresh cloud machines may.
    other_home.run("create", "--provider", "mailbox", "--name", "desk")
    for each in (home, other_home):
        each.run("config", "set", "remote.enabled", "true")
    home.run("node", "add", "--id", "front", *sshd.flags(), "--host-key", ssh.fingerprint(sshd.host_key))
    asked = home.send("desk@front", "hello")
    other_home.reaches(asked, "accepted_by_provider")
    other_home.run("reply", asked, "--body", "back")
    assert home.json("wait", asked, "--timeout", "60")["reply"]["body"] == "back"
    error = home.json("send", "--to", "desk", "--body", "x", status=3)["error"]
    assert (error["code"], error["near"]) == ("target_not_found", ["desk@front"])

    home.run("config", "set", "remote.enabled", "false")
    until(lambda: not sshd.sessions())


def test_two_nodes_that_dial_each_other_keep_one_name_each(home, other_home, sshd):
    ssh.link(home, sshd)
    home.run("create", "--provider", "mailbox", "--name", "private")
    with contextlib.closing(ssh.Sshd(home)) as back:
        flags = *back.flags(), "--host-key", ssh.fingerprint(back.host_key)
        other_home.run("node", "add", "--id", "twin", *flags)
        assert "as node laptop" in other_home.json("node", "verify", "--id", "twin", status=4)["error"]["message"]
        other_home.run("node", "remove", "--id", "twin")
        other_home.run("node", "add", "--id", "laptop", *flags)
        other_home.run("node", "verify", "--id", "laptop")
        there, here = home.send("mailbox@front", "there"), other_home.send("private@laptop", "here")
        assert soak.drain(home, "private", 1)[0].from_node == home.json("list", "nodes")["node_id"] == "front"
        soak.drain(other_home, "mailbox", 1)
        home.reaches(there, "seen"), other_home.reaches(here, "seen")

        other_home.run("create", "--provider", "mailbox", "--name", "hidden")
        home.run("discover", "@front")
        sshd.cut()  # the other link stays up, but this agent may not be addressed on it
        home.reaches(home.send("hidden@front", "while it redials"), "accepted_by_provider")
