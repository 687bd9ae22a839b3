"""The fuzzer's checks, on its seeds, on every prefix of them, and on inputs that are known to be hard."""

import pytest

from bench.fuzz import SEEDS, TARGETS

HEADER = b"display_name\tprovider\tprovider_session_id\tlast_seen_at\n"
HARD = {
    "frames": [b"\xff\xfe\x00\xd8\n\x00", b'{"to":["a"],"ids":[[]],"body":"\\ud800"}\n', b"[" * 2000 + b"\n"],
    "tsv": [
        HEADER + b'"a\tmailbox\t1\nb"\tmailbox\t2\n',
        HEADER + b'a\tmailbox\t1\t"\n',
        HEADER + b"a\tmailbox\t1\t0001-01-01T00:00+23:00\n",
        HEADER + b'"# a"\tmailbox\t1\n',
        HEADER + b"a\tmailbox\t1\nb\tmailbox\t1\n",
        HEADER + b'"a"\t"mailbox"\t"1"\t"stray\n',
    ],
    "jsonc": [b"[1 // a\r,2]", b"{/**/}", b"[" * 200],
    "transcripts": [b'name: "\\UFFFFFFFF\\ud800"\n', b'{"kind":1,"k":[]}\n{"kind":0,"v":[]}\n', b"[" * 2000],
}


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_breaks_a_parser(name):
    for data in (*HARD[name], *(seed[:end] for seed in SEEDS[name] for end in range(len(seed) + 1))):
        TARGETS[name](data)
