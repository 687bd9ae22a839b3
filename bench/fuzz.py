"""Fuzz the parsers that AxiOwl has written itself. Needs `pip install atheris`.

python -m bench.fuzz [--seconds 30] [TARGET ...]

An input that breaks a check is printed and saved under the temp folder. Keep it in tests/robustness/test_parsers.py.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

if "--here" in sys.argv:  # coverage is added as modules load
    import atheris

    _instrumented = atheris.instrument_imports(include=["axiowl"])
else:
    _instrumented = contextlib.nullcontext()

with _instrumented:
    from axiowl.cli import batch
    from axiowl.errors import AxiOwlError
    from axiowl.host import jsonc
    from axiowl.model import Agent
    from axiowl.pipeline.send import read_send
    from axiowl.providers import transcripts
    from axiowl.providers.antigravity import store as antigravity
    from axiowl.providers.claude_code import receipts
    from axiowl.providers.claude_code import store as claude_code
    from axiowl.providers.copilot import store as copilot
    from axiowl.providers.cursor import cli_store as cursor
    from axiowl.providers.vscode import chat_log
    from axiowl.registry.agents import Registry
    from axiowl.registry.nodes import Nodes
    from axiowl.wire import frames


def check_frames(data):
    """However a stream is cut, the lines are the same, and each is a request or a refusal."""
    step, splitter, lines = 1 + len(data) % 7, frames.LineSplitter(), []
    for start in range(0, len(data), step):
        lines += splitter.feed(data[start : start + step])
    assert lines == data.split(b"\n")[:-1]
    for line in lines:
        with contextlib.suppress(AxiOwlError):
            send = read_send(frames.decode(line), None, None)
            assert send.error or (send.body.encode() and len(send.ids) == len(send.to))
    numbers = [number for chunk in batch._chunks(io.BufferedReader(io.BytesIO(data))) for number, _ in chunk]
    assert numbers == sorted(set(numbers))


def check_tsv(data):
    """A file is refused or read, and an edit of it changes the edited rows and no others."""

    async def edit(path):
        await Nodes(path).refresh()
        await (registry := Registry(path, str)).refresh()
        if not registry.unreadable:
            first = next(iter(registry.rows.values()))._replace(last_error="x", aliases=("y",))
            await registry.edit(lambda patch: (patch.put(first), patch.put(Agent("new", (), "mailbox", "new id"))))
            await (again := Registry(path, str)).refresh()
            assert again.rows == registry.rows, (again.rows, registry.rows, again.unreadable)

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.tsv")).write_bytes(data)
        os.utime(path, (0, 0))  # or the edit would wait for the save to end
        asyncio.run(edit(str(path)))


def check_jsonc(data):
    """An edit changes the one value, and taking out what was added gives the first value back."""
    try:
        document = jsonc.Document(data.decode(errors="replace"))
    except jsonc.JsonError:
        return
    if not document.root:
        document = document.with_root()
    if not (root := document.root).opener:
        return
    before, key = document.value(root), "added key" if root.opener == "{" else None
    more = document.append(root, {"a": [1]}, key)
    assert more.value(more.root) == (before | {key: {"a": [1]}} if key else [*before, {"a": [1]}])
    less = more.remove(more.root, more.root.children[-1])
    assert less.value(less.root) == before
    for index, child in enumerate(root.children[:5]):
        others = [document.source(each) for each in root.children if each is not child]
        without, changed = document.remove(root, child), document.replace(child, [None])
        assert list(map(without.source, without.root.children)) == others
        assert changed.value(changed.root.children[index]) == [None]


def check_transcripts(data):
    """No reader raises, and both directions see the same records."""
    records = list(transcripts.records(data))
    assert json.dumps(records[::-1]) == json.dumps(list(transcripts.records_reversed(data)))
    for title in (chat_log.title_in(data), claude_code.title_in(data), cursor.chat_from("", data).title):
        title.encode()
    chat_log.replay(data)
    receipts.parse(data)
    copilot.parse_workspace(data)
    copilot.holds_message(records, "x")
    antigravity.folders_in(data)
    cursor.stored_from(data.hex())
    for record in records:
        claude_code.origin_of(record, "kind")
        cursor.user_text(record)
        antigravity.incoming_text(record)


TARGETS = {"frames": check_frames, "tsv": check_tsv, "jsonc": check_jsonc, "transcripts": check_transcripts}
SEEDS = {
    "frames": [
        b'{"id":1,"op":"send","ids":["01900000-0000-7000-8000-000000000000"],"to":["a"],"body":"b","key":1}\n',
        '{"to":"a","body":"\\u00e9","expires":1.5}\r\n'.encode("utf-16"),
    ],
    "tsv": [
        b"title\nDisplay Name\tprovider\tprovider_session_id\tnode_id\tenabled\tlast_seen_at\tport\tnote\r\n"
        b'"a ""b"""\tmailbox\t1\t\tyes\t1/31/2027 9:30 PM\t22\t"x\ny"\r\n# no\n'
        b"'=c\tcodex\t2\tgpu\t\t2027-01-31T09:30+01:00\n"
    ],
    "jsonc": [b'\xef\xbb\xbf{ // a\r\n  "b": [1, /* c */ 2.5e3,], "d": {"e": "\\u00e9"}, // f\n}', b"[null // a\n]"],
    "transcripts": [
        b'{"kind":0,"v":{"customTitle":"t","requests":[{"message":{"text":"x"},"modelState":{"value":0}}]}}\n'
        b'{"kind":2,"k":["requests"],"i":0,"v":[{}]}\n{"kind":1,"k":["customTitle"],"v":"\\ud800"}\n',
        b'{"type":"custom-title","customTitle":"t"}\n{"role":"user","message":{"content":[{"text":"x"}]}}\n',
        b'{"action":"peer_message_status","status":"held","dropped_msg_ids":["a"]}',
        b"id: 1\nname: \"a\\U0001F989\\x41\\u00e9\\n\"\nsummary: |-\n  x\ncwd: 'it''s'\n",
    ],
}


def _fuzz_here(name, seconds):
    corpus = Path(tempfile.mkdtemp(prefix=f"axiowl-fuzz-{name}-"))
    for number, seed in enumerate(SEEDS[name]):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-max_len=2048", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *flags], TARGETS[name])
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--here", choices=TARGETS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not importlib.util.find_spec("atheris"):
        sys.exit("This needs atheris: pip install atheris")
    if options.here:
        _fuzz_here(options.here, options.seconds)
    command = [sys.executable, "-m", "bench.fuzz", f"--seconds={options.seconds}", "--here"]  # libFuzzer never returns
    if failed := [name for name in options.targets or TARGETS if subprocess.run([*command, name]).returncode]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
