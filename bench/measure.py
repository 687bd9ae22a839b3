"""Timing, and printing what was timed."""

import os
import platform
import sqlite3
import statistics
import time
from typing import NamedTuple


class Run(NamedTuple):
    rate: float
    p50: float
    p99: float
    """Milliseconds."""

    @classmethod
    def of(cls, count, seconds, latencies=(0,)):
        ordered = sorted(latencies)
        return cls(count / seconds, 1000 * statistics.median(ordered), 1000 * ordered[int(len(ordered) * 0.99)])

    @classmethod
    def median(cls, runs):
        return cls(*map(statistics.median, zip(*runs, strict=True)))


def seconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def machine(folder):
    """The hardware in a line, with what a 4 KB append and its sync cost on the disk under `folder`."""
    with open(os.path.join(folder, "sync-probe"), "wb", buffering=0) as file:
        sync = statistics.median(
            seconds(lambda: (file.write(bytes(4096)), os.fsync(file.fileno()))) for _ in range(200)
        )
    versions = f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    return f"{os.cpu_count()}-core {platform.system()}, {versions}; a 4 KB append and sync takes {sync * 1000:.2f} ms"


def print_table(headings, rows):
    """As Markdown."""
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
