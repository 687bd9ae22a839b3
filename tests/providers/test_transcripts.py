"""The shared reader of vendors' JSON-lines files."""

import json

from hypothesis import given
from hypothesis import strategies as st

from axiowl.providers import transcripts

GARBAGE = [b"", b"[1]", b'"x"', b'{"torn": "ke', b"\xff\x00key", b"[" * 100_000]


@given(
    st.lists(
        st.one_of(st.sampled_from(GARBAGE), st.dictionaries(st.sampled_from(["key", "a"]), st.text(), min_size=1))
    ),
    st.sampled_from([b"", b"key"]),
)
def test_both_directions_give_the_good_records_only(lines, needle):
    data = b"\n".join(line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
    wanted = [line for line in lines if isinstance(line, dict) and needle in json.dumps(line).encode()]
    assert list(transcripts.records(data, needle)) == wanted
    assert list(transcripts.records_reversed(data, needle)) == wanted[::-1]


def test_reading_a_file_that_grows_and_is_rewritten(tmp_path):
    path = tmp_path / "t.jsonl"
    assert transcripts.since(path) == ([], 0) and not list(transcripts.latest(path))
    written = [{"n": n, "pad": "x" * (n * 7919 % 150_000)} for n in range(40)]
    whole = b"".join(json.dumps(each).encode() + b"\n" for each in written)
    path.write_bytes(whole + b'{"n": 40')
    assert list(transcripts.latest(path)) == written[::-1] and list(transcripts.earliest(path)) == written
    assert transcripts.since(path) == (written, len(whole))
    path.write_bytes(whole + b'{"n": 40}\n')
    assert transcripts.since(path, len(whole)).records == [{"n": 40}]
    path.write_bytes(b'{"title": "cut \\ud83e"}\n')
    (only,) = transcripts.since(path, len(whole)).records
    assert transcripts.text_at(only, "title") == "cut ?" and transcripts.text_at(only, "title", "deeper") == ""


def test_the_cache_parses_once_per_change(tmp_path):
    path, parsed = tmp_path / "t.jsonl", []
    cache = transcripts.FileCache(lambda name: parsed.append(name) or transcripts.read(name, -2))
    assert cache.get(path) is None
    path.write_bytes(b"one")
    assert cache.get(path) == cache.get(path) == b"ne" and len(parsed) == 1
    path.write_bytes(b"three")
    assert cache.get(path) == b"ee"
    assert cache.get(tmp_path) is None
