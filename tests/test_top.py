"""`axiowl top`, as a snapshot and in a terminal."""

import shlex

import pytest
from rich.cells import cell_len

from tests.rig.home import AXIOWL, until
from tests.rig.terminal import Terminal

MARKUP = "[blink red]猫 :smile:[/x]"


def add_mailboxes(home, count):
    with open(home.root / "registry" / "agents.tsv", "a", encoding="utf-8") as file:
        file.writelines(f"worker {n} {'猫' * 40}\t\tmailbox\tw{n}\n" for n in range(count))


def test_a_snapshot_shows_reach_lanes_and_what_is_stuck(home, puppets, owl):
    home.run("config", "set", "delivery.confirm_within", "0.1")
    assert "none" in home.run("top").stdout
    add_mailboxes(home, 1000)
    puppets.set("idle")
    lost = owl.send(puppets.set("lossy", mode="swallow"), "x").message_id
    held = owl.send(puppets.set("careful", mode="hold"), "x").message_id
    home.reaches(lost, "uncertain"), home.reaches(held, "held")
    puppets.set("busy", mode="busy", title=MARKUP)
    waiting = owl.send_many({"to": "busy", "body": "secret", "run_id": "\x1b[2J"} for _ in range(7))
    until(lambda: "busy" in owl.status(waiting[-1].message_id).reason)

    snapshot = home.json("top", "--rows", "6")
    assert (snapshot["reach"]["wakes_now"], snapshot["reach"]["pull_only"]) == (4, 1001)
    lanes = [(row["display_name"], row["waiting"], row["waiting_bytes"]) for row in snapshot["agents"]]
    assert lanes[0] == (MARKUP, 7, 42) and [depth for _, depth, _ in lanes] == [7, 2, 1, 0, 0, 0]
    assert {name for name, _, _ in lanes[3:5]} == {"idle", "lossy"}
    assert snapshot["agents"][0]["oldest_seconds"] > 0 and snapshot["agents"][0]["reason"] == "the session is busy"
    assert [(mail["message_id"], mail["state"]) for mail in snapshot["stuck"]] == [(lost, "uncertain"), (held, "held")]
    assert [mail["message_id"] for mail in snapshot["recent"]] == [each.message_id for each in waiting[:0:-1]]
    text = home.run("top").stdout
    assert MARKUP in text and held in text and "20 of 1,005" in text and "\x1b" not in text and "secret" not in text


@pytest.mark.needs("tmux")
@pytest.mark.parametrize("columns", [80, 200])
def test_the_live_view_fits_follows_and_gives_the_terminal_back(home, owl, columns):
    script = (
        f'before=$(stty -g); {shlex.join(AXIOWL)} top; echo "ended $?"; [ "$(stty -g)" = "$before" ] && echo same; cat'
    )
    terminal = Terminal(home, ["bash", "-c", script], columns=columns, rows=24)
    terminal.shows("1 pull_only")
    add_mailboxes(home, 1000)
    owl.create("mailbox", MARKUP)
    owl.send_many({"to": f"w{n}", "body": "x"} for n in range(1000))
    owl.call("pause")
    held = owl.send_many({"to": MARKUP, "body": "x"} for _ in range(30))
    home.kill_broker()
    terminal.shows("30 held")
    terminal.shows("STATE")
    screen = until(lambda: (now := terminal.screen()).count("STATE") == 2 and now)
    assert len(screen.splitlines()) == 24 and max(map(cell_len, screen.splitlines())) <= columns
    assert all(text in screen for text in ("PAUSED", "q quits", "1,002 pull_only", "[blink red]", held[0].message_id))
    terminal.press("q")
    terminal.shows("ended 0\nsame")
    assert "PAUSED" not in terminal.screen()
