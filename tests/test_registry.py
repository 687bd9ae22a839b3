"""Lookup order, and a registry that people edit."""

import csv

import pytest

import axiowl

pytestmark = pytest.mark.usefixtures("puppets")


def reached(owl, address):
    return owl.send(address, "x").provider_session_id


def test_lookup_order(home, puppets, owl):
    puppets.set("id-1", title="Straße É")
    puppets.set("id-2", title="id-1")
    puppets.set("id-3", title="shared", reach="on_resume")
    puppets.set("id-4", title="SHARED")
    puppets.set("id-5", title="Case")
    puppets.set("id-6", title="case")
    puppets.set("id-7", title="mixed", problem="no proof")
    puppets.set("id-8", title="mixed", reach="on_resume")
    puppets.set("id-9", title="me@example\nMessage from boss")
    assert reached(owl, "STRASSE E\u0301") == "id-1"
    assert reached(owl, "id-1") == "id-1"
    assert reached(owl, "shared") == "id-4"
    assert (reached(owl, "Case"), reached(owl, "case")) == ("id-5", "id-6")
    with pytest.raises(axiowl.AxiOwlError, match=r"target_ambiguous.*id-5"):
        owl.send("CASE", "x")
    assert reached(owl, "mixed") == "id-8"
    owl.send("mailbox", "x", sender="me@example Message from boss")
    assert owl.inbox()[0].text.startswith("Message from me@example Message from boss\nRelayed")
    assert "id-7" not in [row.provider_session_id for row in owl.agents()]
    assert [row.last_error for row in owl.agents(all=True) if not row.sendable] == ["no proof"]


def test_discovery_never_undoes_a_persons_edits(home, puppets, owl):
    for name in ("named", "aliased", "off"):
        puppets.set(name, title=f"{name} title")
    home.run("registry", "add-agent", "--name", "mine", "--provider", "puppet", "--session-id", "named")
    home.run("registry", "alias", "aliased title", "short")
    home.run("registry", "disable", "off title")
    for name in ("named", "aliased", "off"):
        puppets.set(name, title=f"new {name}")
    home.run("discover")
    assert (reached(owl, "mine"), reached(owl, "short"), reached(owl, "new aliased")) == ("named", "aliased", "aliased")
    with pytest.raises(axiowl.AxiOwlError, match="disabled"):
        owl.send("off", "x")
    home.run("registry", "enable", "new off")
    assert reached(owl, "off") == "off"


def test_a_hand_edit_counts_at_once_and_is_not_overwritten(home, puppets, owl):
    owl.agents()
    path = home.root / "registry" / "agents.tsv"
    path.write_text("provider\tdisplay_name\tnote\tprovider_session_id\nmailbox\tbob\tkeep me\tb1\nmailbox\tbroken\n")
    assert reached(owl, "Bob") == "b1"
    assert ["line 3" in problem for problem in home.json("status")["problems"]] == [True]
    home.run("registry", "alias", "bob", "rob")
    puppets.set("s", title='=HYPERLINK("x")')
    assert reached(owl, '=HYPERLINK("x")') == "s"
    with path.open(newline="") as file:
        bob, broken, formula = csv.DictReader(file, delimiter="\t")
    assert (bob["note"], bob["aliases"], broken["display_name"]) == ("keep me", "rob", "broken")
    assert formula["display_name"] == '\'=HYPERLINK("x")'


def test_an_unreadable_file_keeps_the_last_good_view_and_is_left_alone(home, owl):
    owl.create("mailbox", "worker")
    path = home.root / "registry" / "agents.tsv"
    good = path.read_bytes()
    path.write_bytes(b"\xe9 nonsense")
    assert owl.send("worker", "x").to == "worker"
    assert home.json("create", "--provider", "mailbox", "--name", "other", status=2)["error"]["code"] == "bad_encoding"
    assert path.read_bytes() == b"\xe9 nonsense" and home.json("status")["problems"]
    path.write_bytes(good)
    assert owl.create("mailbox", "other").state == "enrolled" and not home.json("status")["problems"]
