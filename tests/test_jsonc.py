"""The JSONC editor against an independent parser, and the file steps that are built on it."""

import json
import os

import anyio
import json5
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from axiowl.errors import AxiOwlError
from axiowl.host.jsonc import MAX_DEPTH, Document, JsonError
from axiowl.providers import ledger
from axiowl.providers.file_steps import JsonEntry, JsonItem, OwnFile

examples = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
words = st.text('ab"\\/*,}] é🦉', max_size=4)
scalars = st.none() | st.booleans() | st.integers(-99, 99) | st.just(1.5) | words
values = st.recursive(scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(words, v, max_size=3), max_leaves=6)
gaps = st.lists(
    st.sampled_from([" ", "\t", "\n", "\r\n", "\n    ", '// a, "b" } \n', "/* ,] // */", "/*\n*/"]), max_size=2
).map("".join)


def written(draw, value):
    """The value as a person might have typed it."""
    if not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        members = [f"{written(draw, k)}{draw(gaps)}:{draw(gaps)}{written(draw, v)}" for k, v in value.items()]
    else:
        members = [written(draw, item) for item in value]
    inner = ",".join(draw(gaps) + member + draw(gaps) for member in members)
    inner += ("," if members and draw(st.booleans()) else "") + draw(gaps)
    return f"{{{inner}}}" if isinstance(value, dict) else f"[{inner}]"


def oracle(text):
    return json5.loads(text.removeprefix("\ufeff"))


def comments(text):
    return text.count('// a, "b" } ') + text.count("/* ,] // */") + text.count("/*\n*/")


@examples
@given(st.data(), st.dictionaries(words, values, min_size=1, max_size=4), values)
def test_edits_agree_with_json_five(data, value, new):
    text = data.draw(st.sampled_from(["", "\ufeff"])) + data.draw(gaps) + written(data.draw, value) + data.draw(gaps)
    document = Document(text)
    assert document.value(document.root) == oracle(text) == value

    longer = document.append(document.root, new, "new")
    assert longer.value(longer.root) == value | {"new": new} and oracle(longer.text).keys() == {*value, "new"}
    assert longer.remove(longer.root, longer.find(["new"])).text == text

    key = data.draw(st.sampled_from(list(value)))
    member = document.find([key])
    assert oracle(document.replace(member, [1]).text) == value | {key: [1]}
    shorter = document.remove(document.root, member).text
    assert oracle(shorter) == {k: v for k, v in value.items() if k != key}
    assert comments(shorter) == comments(text) - comments(text[member.head : member.end])


@examples
@given(st.text('{}[]",:/*\\ \n01-.etrunl', max_size=12))
def test_any_text_is_read_as_json_five_reads_it_or_refused(text):
    try:
        document = Document(text)
    except JsonError:
        with pytest.raises(ValueError):
            json.loads(text)
    else:
        assert document.root is None or document.value(document.root) == oracle(text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n"key": "SECRET" "b"}', "line 2: expected a comma or }"),
        ("{'a': 1}", "line 1: expected a key in double quotes"),
        ('{"a" 1}', "line 1: expected a colon"),
        ("[1,,]", "line 1: expected a value"),
        ("{} /* open", "line 1: expected the end of the file"),
        ("[" * 1_000_000, f"line 1: nested more than {MAX_DEPTH} deep"),
        ('"' + "a" * 1_000_000, "line 1: expected a value"),
        ("9" * 5000, "line 1: expected the end of the file"),
    ],
    ids=range(8),
)
def test_refusals_name_the_line_and_quote_nothing(text, problem):
    with pytest.raises(JsonError) as caught:
        Document(text)
    assert str(caught.value) == problem


def test_new_members_follow_the_layout():
    document = Document('{\r\n\t"a": 1, // one\r\n\t"b": {} // two\r\n}\r\n')
    document = document.append(document.find(["b"]), [1], "c")
    assert document.append(document.root, True, "d").text == (
        '{\r\n\t"a": 1, // one\r\n\t"b": {\r\n\t\t"c": [\r\n\t\t\t1\r\n\t\t]\r\n\t}, // two\r\n\t"d": true\r\n}\r\n'
    )


def run(*calls):
    async def each():
        return [await call() for call in calls]

    return anyio.run(each)


def steps_on(path):
    return [
        JsonEntry(path, ("servers", "axiowl"), {"command": ["python"]}, "a server"),
        JsonEntry(path, ("flag",), True, "a flag"),
        JsonItem(path, ("rules", "allow"), "send", "a rule"),
        JsonItem(path, ("rules", "allow"), "ask", "another rule"),
    ]


def some_of(**members):
    return st.fixed_dictionaries({}, optional=members)


@examples
@given(
    st.data(),
    some_of(
        servers=some_of(axiowl=values, other=values),
        flag=st.sampled_from([True, False, 1]),
        rules=some_of(allow=st.lists(st.sampled_from(["send", "theirs"]), max_size=2), deny=values),
    ),
)
def test_steps_undone_in_any_order_leave_the_same_bytes(home, data, value):
    path = home.path / "settings.json"
    text = data.draw(st.sampled_from(["", "\ufeff"])) + data.draw(gaps)
    text += written(data.draw, value) + data.draw(gaps) if value else data.draw(st.sampled_from(["", "// end", "{ }"]))
    path.write_bytes(text.encode())
    (home.root / "setup" / "ledger.json").unlink(missing_ok=True)
    steps = steps_on(path)

    run(*[step.apply for step in data.draw(st.permutations(steps))] * 2)
    assert all(run(*[step.is_done for step in steps]))
    now = oracle(path.read_bytes().decode())
    assert now["flag"] is True and now["rules"]["allow"].count("ask") == 1
    assert now["servers"] == value.get("servers", {}) | {"axiowl": {"command": ["python"]}}

    run(*[step.undo for step in data.draw(st.permutations(steps))] * 2)
    assert path.read_bytes() == text.encode()
    assert not any(run(*[step.is_present for step in steps])) and not ledger.notes_on(path)


def test_files_and_folders_that_were_made_go(home):
    folder = home.path / "vendor"
    theirs = home.path / "theirs.js"
    theirs.write_bytes(b"\xffold")
    steps = [*steps_on(folder / "a" / "settings.json"), OwnFile(folder / "b" / "owl.js", "é", "a plugin")]
    steps.append(OwnFile(theirs, b"first", "a script"))
    run(*[step.apply for step in steps], OwnFile(theirs, b"second", "a later version").apply)
    assert (folder / "b" / "owl.js").read_bytes() == "é".encode() and theirs.read_bytes() == b"second"
    assert json.loads(steps[0].path.read_text())["rules"] == {"allow": ["send", "ask"]}
    run(*[step.undo for step in steps])
    assert not folder.exists() and theirs.read_bytes() == b"\xffold"


def test_edits_made_in_between_survive(home):
    path = home.path / "vendor" / "settings.json"
    steps = steps_on(path)
    run(*[step.apply for step in steps])
    now = json.loads(path.read_text())
    now["servers"]["axiowl"]["env"] = {}
    now["rules"]["allow"].append("theirs")
    path.write_text("// mine\n" + json.dumps(now | {"flag": False, "theme": "dark"}))
    run(*[step.undo for step in steps])
    assert path.read_text().startswith("// mine\n")
    assert oracle(path.read_text()) == {"flag": False, "rules": {"allow": ["theirs"]}, "theme": "dark"}


def test_a_later_version_replaces_its_own_and_still_undoes_to_the_start(home):
    path = home.path / "settings.json"
    path.write_text(began := '{"hooks": ["other"], "tool": /* mine */ [1, 2]}')

    def version(number):
        hook = JsonItem(path, ("hooks",), f"owl {number}", "a hook", lambda item: item.startswith("owl"))
        return hook, JsonEntry(path, ("tool",), number, "a tool")

    run(*[step.apply for step in (*version(1), *version(2))])
    assert oracle(path.read_text()) == {"hooks": ["other", "owl 2"], "tool": 2}
    run(*[step.undo for step in version(3)])
    assert path.read_text() == began


def test_without_the_ledger_only_what_names_the_state_root_goes(home):
    path = home.path / "settings.json"
    steps = [JsonEntry(path, ("axiowl",), ["--home", str(home.root)], "a server"), JsonEntry(path, ("on",), 1, "on")]
    run(*[step.apply for step in steps])
    (home.root / "setup" / "ledger.json").unlink()
    assert run(*[step.is_present for step in steps]) == [True, False]
    run(*[step.undo for step in steps])
    assert json.loads(path.read_text()) == {"on": 1}


def test_a_write_by_someone_else_during_ours_is_kept(home):
    path = home.path / "settings.json"
    path.write_text('{"list": [0]}')

    def is_ours(_):
        if "theirs" not in path.read_text():
            path.write_text('{"list": [0], "theirs": 1}')

    run(JsonItem(path, ("list",), 1, "an item", is_ours).apply)
    assert json.loads(path.read_text()) == {"list": [0, 1], "theirs": 1}


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_a_link_and_a_mode_are_kept(home):
    real, link = home.path / "real.json", home.path / "link.json"
    real.write_text("{}")
    real.chmod(0o640)
    link.symlink_to(real)
    run(JsonEntry(link, ("a",), 1, "a key").apply)
    assert link.is_symlink() and json.loads(real.read_text()) == {"a": 1} and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("data", [b'{"a": ', b"[]", b'{"rules": 1}', b'{"rules": {"allow": {}}}', b"\xff\xfe{\0}\0"])
def test_a_file_that_cannot_be_understood_is_left_alone(home, data):
    path = home.path / "settings.json"
    path.write_bytes(data)
    step = steps_on(path)[-1]
    for call in (step.is_done, step.apply, step.undo):
        with pytest.raises(AxiOwlError, match=r"bad_file: .*settings\.json"):
            run(call)
    assert path.read_bytes() == data
