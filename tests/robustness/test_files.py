"""Files as people, PowerShell and spreadsheets save them: the clean result, or the file, the line and the cause."""

import asyncio
import csv
import json
import threading

import pytest

import axiowl
from axiowl.errors import AxiOwlError
from axiowl.host import config
from axiowl.model import Sighting
from axiowl.registry.agents import Registry
from axiowl.registry.enrollment import enrolled
from axiowl.registry.nodes import Nodes
from axiowl.settings import Settings
from tests.rig.home import until

WHEN = "2027-01-31T09:30:00Z"
AGENTS = [
    ["display_name", "aliases", "provider", "provider_session_id", "enabled", "last_seen_at"],
    ["Réviseur", "rev,r1", "mailbox", "m1", "true", WHEN],
    ["builder", "", "codex_cli", "c1", "false", ""],
]
NODES = [["node_id", "display_name", "port", "enabled", "last_seen_at"], ["gpu", "Größe", "2222", "true", WHEN]]


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def respelled(old, new):
    return lambda rows: tsv(rows).replace(old, new)


SAVED = {
    "UTF-8": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}
TYPED = {
    "clean": tsv,
    "reordered": lambda rows: tsv(row[::-1] for row in rows),
    "re-cased": lambda rows: tsv([[name.replace("_", " ").title() for name in rows[0]], *rows[1:]]),
    "title row": lambda rows: tsv([["Our agents", "", ""], [], *rows]),
    "blank rows": lambda rows: tsv([rows[0], [], [""] * 5, *rows[1:], [" "]]),
    "quoted": lambda rows: tsv([f'"{cell}"' for cell in row] for row in rows),
    "padded": lambda rows: tsv([*(f" {cell} " for cell in row), "", ""] for row in rows),
    "TRUE": lambda rows: tsv(rows).replace("true", "TRUE").replace("false", "FALSE"),
    "yes": lambda rows: tsv(rows).replace("true", "yes").replace("false", "No"),
    "line break in a note": lambda rows: tsv([["note", *rows[0]], *(['"a ""b""\nc"', *row] for row in rows[1:])]),
    "stray quotes": lambda rows: tsv(
        [["note", *rows[0]], *([note, *row] for note, row in zip(['"a', 'b"'], rows[1:], strict=False))]
    ),
    "2222.0": respelled("2222", "2222.0"),
    **{when: respelled(WHEN, when) for when in ("2027-01-31 09:30:00", "2027/1/31 9:30", "2027-01-31T10:30+01:00")},
    **{when: respelled(WHEN, when) for when in ("1/31/2027 9:30 AM", "31.01.2027 09:30", "31-Jan-2027 09:30")},
}


def load(kind, path, data=None):
    if data is not None:
        path.write_bytes(data)
    table = Registry(str(path), str) if kind is AGENTS else Nodes(str(path))
    asyncio.run(table.refresh())
    return table


@pytest.mark.parametrize("rows", [AGENTS, NODES], ids=["agents", "nodes"])
def test_each_way_of_saving_a_table_gives_the_same_rows(tmp_path, rows):
    clean = load(rows, tmp_path / "t.tsv", tsv(rows).encode()).rows
    assert WHEN in [row.last_seen_at for row in clean.values()]
    for typed, spell in TYPED.items():
        for saved, save in SAVED.items():
            table = load(rows, tmp_path / "t.tsv", save(spell(rows)))
            assert (table.rows, table.problems, table.unreadable) == (clean, [], None), (typed, saved)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (tsv(AGENTS).encode("cp1252"), "line 2: this is not UTF-8"),
        (tsv(AGENTS).replace("\t", ";").encode(), "line 1: the columns are not separated by tabs"),
        (tsv(AGENTS).replace("display_name", "name").encode(), "line 1: the header has no column display_name"),
        (tsv(AGENTS).replace("aliases", "Provider").encode(), "line 1: two columns are named provider"),
        (tsv(AGENTS).replace("false", "maybe").encode(), "line 3: enabled is 'maybe'"),
        (tsv(AGENTS).replace(WHEN, "01/02/2027").encode(), "line 2: last_seen_at is '01/02/2027'"),
        (tsv([*AGENTS, AGENTS[1]]).encode(), "line 4: it repeats an earlier row"),
    ],
)
def test_a_table_that_cannot_be_understood_names_file_line_and_cause(tmp_path, data, said):
    table = load(AGENTS, path := tmp_path / "t.tsv", data)
    (problem,) = [table.unreadable.message] if table.unreadable else table.problems
    assert problem.startswith(f"{path}, {said}")


def test_settings_as_saved_are_read_and_can_be_changed(tmp_path):
    path, text = tmp_path / "config.toml", '# café\n[Body]\nMax_Bytes = 5_000\n\n[remote]\nenabled = "yes"\n'
    for save in SAVED.values():
        path.write_bytes(save(text))
        assert config.read(str(path)) == Settings(body_max_bytes=5000, remote_enabled=True)
        config.write(str(path), "body.max_bytes", "7")
        assert config.read(str(path)) == Settings(body_max_bytes=7, remote_enabled=True)
        assert path.read_text("utf-8").startswith("# café\n")
    for bad, line in [("\n[remote]\nenabled = TRUE", 3), ("\nbody = 5", 2), ("[body]\nmax_byte = 1", 2)]:
        path.write_text(bad)
        for use in (config.read, lambda name: config.write(name, "body.max_bytes", "7")):
            with pytest.raises(AxiOwlError, match=rf"bad_file: .*config.toml.*line {line}\b"):
                use(str(path))
        assert path.read_text() == bad


def test_batch_and_body_files_as_saved(home, owl):
    batch = "".join(json.dumps({"to": "mailbox", "body": body}, ensure_ascii=False) + "\n\n" for body in "é\U0001f989")
    for saved, save in SAVED.items():
        (home.project / "batch").write_bytes(save(batch))
        (home.project / "body").write_bytes(save("é\nend"))
        assert [result["line"] for result in home.lines("send", "--batch", "batch")] == [1, 3], saved
        home.run("send", "--to", "mailbox", "--body-file", "body")
        newline = "\r\n" if saved in ("BOM and CRLF", "UTF-16") else "\n"
        assert [mail.body for mail in owl.inbox()] == ["é", "\U0001f989", f"é{newline}end"], saved


def test_titles_stay_text_in_the_file_and_on_the_terminal(home, puppets, owl):
    titles = ["=1+1", "+1", "-1", "@x", "'=x", "# Plan", '"quoted" tail', "a\tb", "red\x1b[31m\x07\x9b0m\u202e"]
    for number, title in enumerate(titles):
        puppets.set(f"s{number}", title=title, mode="busy")
    names = sorted(row.display_name for row in owl.agents())
    path = home.root / "registry" / "agents.tsv"
    assert sorted(row.display_name for row in load(AGENTS, path).rows.values()) == names and "# Plan" in names
    with path.open(newline="", encoding="utf-8") as file:
        assert not [cell for row in csv.reader(file, delimiter="\t") for cell in row if cell.startswith((*"=+-@",))]
    with path.open("a", encoding="utf-8") as file:
        file.write("hand\x1b]0;x\x07\t\tmailbox\th1\tlocal\t\x1b[2J\n")
    sent = home.send(f"s{len(titles) - 1}", "x", "--run-id", "\x1b[2J")
    for words in (
        ["list", "agents", "--all"],
        ["status"],
        ["status", sent],
        ["trace", sent],
        ["log"],
        ["status", "\x1b"],
    ):
        done = home.run(*words, status=None)
        assert not {*"\x1b\x07\x9b\u202e"} & {*done.stdout, *done.stderr}, words


def test_a_spreadsheets_file_is_patched_as_it_was_saved(home, owl):
    owl.agents()
    path = home.root / "registry" / "agents.tsv"
    path.write_bytes(SAVED["UTF-16"](TYPED["title row"](AGENTS)))
    home.run("registry", "alias", "mailbox", "me")  # whose row the file lacks
    text = path.read_bytes().decode("utf-16")
    assert text.startswith("Our agents\t\t\r\n") and "\t".join(AGENTS[1]) + "\r\n" in text
    home.kill_broker()
    assert owl.send("me", "x").to == "mailbox" and not owl.call("status")["problems"]


def test_a_slow_save_is_not_overwritten(home, owl):
    owl.create("mailbox", "old")
    path = home.root / "registry" / "agents.tsv"
    text, made = path.read_text(), []
    with path.open("w") as file:  # which empties it
        (creating := threading.Thread(target=lambda: made.append(owl.create("mailbox", "new")))).start()
        until(lambda: "new" in [line.get("display_name") for line in home.evidence("create-lifecycle")])
        file.write(text + "typed\t\tmailbox\tt1\n")
    creating.join()
    assert made and {row.display_name for row in owl.agents()} == {"mailbox", "old", "typed", "new"}


def test_broken_settings_are_named_until_they_are_put_right(home, owl):
    owl.call("status")
    (home.root / "config.toml").write_text("[body]\nmax_bytes = lots")
    with pytest.raises(axiowl.AxiOwlError, match=r"config.toml.*line 2"):
        owl.send("mailbox", "x")
    (home.root / "config.toml").write_text("[body]\nmax_bytes = 1")
    assert owl.send("mailbox", "x")


def test_a_persons_sendable_false_outlasts_a_passing_problem():
    row = enrolled(None, Sighting("p", "s"), "local", "discovery")._replace(sendable=False)
    for problem in ("no proof", ""):
        row = enrolled(row, Sighting("p", "s", problem=problem), "local", "discovery")
    assert not row.sendable
