"""Each real terminal: from `send` to its model request beside the vendor's own door, and discovery of many sessions."""

import argparse
import contextlib
import os
import statistics
import time
import uuid
from unittest import mock

import axiowl
from bench.measure import machine, print_table, seconds
from tests.rig import programs
from tests.rig.four_terminals import TERMINALS
from tests.rig.home import Home, cut_network
from tests.rig.model import Model

ROUNDS = 13
"""Two messages each, after a round to warm up. Claude Code slows a sender down after 30."""
REST = 1.5
"""Seconds for a turn, or a new broker's imports, to finish."""


@contextlib.contextmanager
def running(kind):
    """The vendor in a throwaway home, and a client of that home's broker."""
    with (
        Home() as home,
        contextlib.closing(Model()) as model,
        contextlib.closing(kind(home, model)) as vendor,
        mock.patch.dict(os.environ, home.env, clear=True),
        axiowl.Client(home.root) as owl,
    ):
        owl.call("status")
        yield vendor, owl


def waking(kind):
    with running(kind) as (vendor, owl):
        vendor.home.run("setup", kind.provider, "--yes")
        session = vendor.open("timed")

        def milliseconds(hand_over):
            time.sleep(REST)
            text, began = f"note {uuid.uuid4().hex}", time.time()
            hand_over(text)
            return 1000 * (vendor.model.sees(text).at - began)

        # In turns, since each request is a little longer than the one before.
        ways = (session.direct, lambda text: owl.send(session.id, text))
        _, *rounds = ([milliseconds(way) for way in ways] for _ in range(ROUNDS + 1))
    direct, ours = map(statistics.median, zip(*rounds, strict=True))
    return [kind.provider, f"{direct:.0f} ms", f"{ours:.0f} ms", f"{ours - direct:+.0f} ms", f"{ours / direct:.2f}"]


def discovery(kind, count, transcript_bytes):
    with running(kind) as (vendor, owl):
        vendor.fabricate(count, transcript_bytes)
        time.sleep(REST)
        assert len(owl.agents(all=True, refresh=False)) == 1, "they were found before the clock started"
        first, *repeats = (seconds(owl.call, "discover", provider=kind.provider) for _ in range(6))
        assert len(owl.agents(all=True, refresh=False)) == count + 1
    return [kind.provider, f"{first * 1000:.0f} ms", f"{statistics.median(repeats) * 1000:.0f} ms"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default: {' '.join(TERMINALS)}")
    parser.add_argument("--sessions", type=int, default=2000)
    parser.add_argument("--transcript-bytes", type=int, default=200_000)
    options = parser.parse_args()
    if not TERMINALS.keys() >= set(options.names):
        parser.error(f"the names are {', '.join(TERMINALS)}")
    kinds = [TERMINALS[name] for name in options.names or TERMINALS]
    for name in {name for kind in kinds for name in kind.needs}:
        programs.locate(name)
    cut_network()

    print(f"From a send to the model request of an idle session, median of {ROUNDS}. Our share's limit is 25 ms.")
    print_table(["Provider", "The vendor's door", "AxiOwl", "Our share", "Ratio"], map(waking, kinds))
    size = f"{options.sessions:,} closed sessions of {options.transcript_bytes:,} bytes each"
    print(f"\nDiscovery of {size}, in the page cache. The limits are 2 s and 200 ms.")
    rows = (discovery(kind, options.sessions, options.transcript_bytes) for kind in kinds)
    print_table(["Provider", "First", "Repeated"], rows)
    with Home() as home:
        print(f"\n{machine(home.path)}.")


if __name__ == "__main__":
    main()
