"""AxiOwl beside hcom and NATS JetStream, in alternating rounds. Prints medians and ratios, and can draw them."""

import argparse
import asyncio
import collections
import statistics
from html import escape
from pathlib import Path

from bench.measure import Run, machine, print_table
from bench.ours import Ours, first_send
from bench.peers import Hcom, Nats
from tests.rig.home import Home

BODY = ("Check the diff, please. " * 43)[:1024]
NAMES = [f"box{number:03d}" for number in range(100)]
# work, our contender, its peer, the ratio that it must reach, and the aim
ROWS = [
    ("Python client, one at a time", "one", "hcom one", 7, 12),
    ("16 concurrent senders", "sixteen", "hcom sixteen", 20, 36),
    ("64 in flight", "sixty-four", "NATS", 0.5, 1),
    ("`send --batch`", "batch", "NATS", 0.5, 1),
    ("MCP sends from 16 sessions", "mcp", "hcom sixteen", 4, 8),
    ("Send to a waiting reader", "reader", "hcom reader", 4, 8),
]


def one_round(ours, hcom, nats, names):
    return {
        "hcom one": hcom.sends(names, BODY, 200, 1),
        "one": asyncio.run(ours.sends(names, BODY, 3000, 1, 1)),
        "hcom sixteen": hcom.sends(names, BODY, 400, 16),
        "sixteen": asyncio.run(ours.sends(names, BODY, 12_000, 16, 1)),
        "mcp": asyncio.run(ours.mcp_sends(names, BODY, 3000, 16)),
        "NATS": asyncio.run(nats.publishes(names, BODY, 30_000, 64)),
        "sixty-four": asyncio.run(ours.sends(names, BODY, 30_000, 1, 64)),
        "batch": ours.batch(names, BODY, 60_000),
        "hcom reader": hcom.to_waiting_reader(names[0], BODY, 20),
        "reader": ours.to_waiting_reader(names[0], BODY, 200),
    }


def ratio(results, mine, theirs):
    """The median of each round's own ratio. For a reader, how many times sooner."""
    pairs = zip(results[mine], results[theirs], strict=True)
    return statistics.median(b.p50 / a.p50 if mine == "reader" else a.rate / b.rate for a, b in pairs)


def cell(runs, is_latency):
    run = Run.median(runs)
    spread = f"{run.p50:.2f} / {run.p99:.1f} ms"
    return spread if is_latency else f"{run.rate:,.0f}/s" + (f" ({spread})" if run.p50 else "")


def chart(bars):
    """Each ratio as a share of its aim."""
    scale, left = 260, 330
    widest = max(1.1, *(value / aim for _, value, _, aim in bars))
    width, height = int(left + scale * widest + 130), 50 + 26 * len(bars)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    parts.append(f'<text x="{left + scale}" y="22" text-anchor="middle">aim</text>')
    for index, (label, value, peer, aim) in enumerate(bars):
        y, length = 34 + 26 * index, scale * value / aim
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(label.replace("`", ""))}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{length:.0f}" height="19" fill="#3a6ea5"/>')
        parts.append(f'<text x="{left + max(length, scale) + 8:.0f}" y="{y + 14}">{value:.3g}x {peer}</text>')
    parts.append(f'<path d="M{left + scale} 28V{height - 12}" stroke="#222" stroke-dasharray="4 3"/>')
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


def beside_peers(rounds):
    """Prints the table, and returns its bars."""
    rows, bars = [], []
    for targets in (1, 100):
        with Home() as home:
            names, results = NAMES[:targets], collections.defaultdict(list)
            ours, hcom, nats = Ours(home, names), Hcom(home, names), Nats(home)
            for _ in range(rounds):
                for name, run in one_round(ours, hcom, nats, names).items():
                    results[name].append(run)
        for work, mine, theirs, must, aim in ROWS:
            value, peer = ratio(results, mine, theirs), theirs.split()[0]
            figures = [cell(results[name], mine == "reader") for name in (mine, theirs)]
            rows.append([work, targets, figures[0], f"{peer} {figures[1]}", f"**{value:.3g}x**", f"{must}x, {aim}x"])
            bars.append((f"{work}, {targets} target{'s' * (targets > 1)}", value, peer, aim))
    print_table(["Work", "Targets", "AxiOwl (median / p99)", "Peer", "Ratio", "Floor, aim"], rows)
    return bars


def processes():
    with Home() as home:
        ours = Ours(home, NAMES[:1])
        idle = ours.megabytes()
        send, hook, python = ours.one_shot(NAMES[0], BODY, 100)
        start, size = map(statistics.median, zip(*(ours.mcp_start() for _ in range(30)), strict=True))
        rows = [
            ["One-shot `axiowl send`", f"{send:.1f} ms, {send / python:.2f}x `python -c pass`", "2.5x, 1.5x"],
            ["A hook with no mail", f"{hook:.1f} ms, {hook / python:.2f}x `python -c pass`", "2x"],
            ["`axiowl mcp`: start to tool list; memory", f"{start:.0f} ms; {size:.1f} MB", "60 ms, 30 ms; 12 MB"],
            [
                "First send with no broker",
                f"{statistics.median(first_send() for _ in range(7)):.0f} ms",
                "700 ms, 400 ms",
            ],
            ["Broker memory: idle; 200 MCP sessions", f"{idle:.0f} MB; {ours.megabytes(200):.0f} MB", "90 MB; 120 MB"],
        ]
        print_table(["Work", "AxiOwl", "Limit, aim"], rows)
        print(f"\n{machine(home.path)}. hcom starts a process for each send; our clients keep their connection.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    options = parser.parse_args()
    bars = beside_peers(options.rounds)
    if options.chart:
        options.chart.write_text(chart(bars))
    processes()


if __name__ == "__main__":
    main()
