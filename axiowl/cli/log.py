"""Printing a log. The files are read in this process, so a long search costs the broker nothing."""

import dataclasses
import itertools
from collections.abc import Iterable

import orjson

from axiowl.cli.options import usage
from axiowl.cli.shell import Shell
from axiowl.evidence.logfile import LogFile
from axiowl.evidence.search import Search
from axiowl.model import Json
from axiowl.text import fold, one_line

_PAGE_LINES = 200
_BODIES_REMEMBERED = 100_000
_SAID_ELSEWHERE = {"seq", "at", "event", "message_id", "from", "to", "reason", "error", "body"}
_DELIVERY_DETAILS = ("run_id", "edge", "method", "body_bytes", "receipt_for", "reply_id")


async def print_log(
    shell: Shell,
    name: str,
    search: Search,
    agent: str | None,
    tail: int | None,
    after: int | None,
    *,
    bodies: bool,
    follow: bool,
) -> None:
    """The last `tail` matches, or else all past `after`; then with `follow`, each that comes."""
    log, printer = LogFile(shell.root.log(name)), _Printer(shell, bodies)
    end = await shell.owl.call("log", name=name, agent=agent)
    last = end["last"]
    if end["problem"]:
        shell.warn(f"The newest lines are not in the log yet: {end['problem']}")
    if agent:
        search = dataclasses.replace(search, agents=frozenset(map(fold, [agent, *end["names"]])))
    if after is not None and after > last:
        raise usage(f"The {name} log ends at seq {last}, before {after}.", "Each log has its own seqs: see --log.")

    def on_gap(first: int, final: int) -> None:
        shell.warn(f"Lines {first} to {final} have been rotated away or deleted.")

    if tail is not None:
        await printer.show(search.tail(log, search.end(log, last), tail))
    else:
        start = max(search.start(log, last), after or 0)
        await printer.show(search.between(log, start, search.end(log, last), on_gap))
    if not printer.count and not follow and not shell.json:
        shell.warn("No lines match.")
    while follow:
        # A broker that dies meanwhile is started again by this call, and the files stay as they were.
        cursor, last = last, (await shell.owl.call("log", name=name, after=last))["last"]
        if last < cursor:
            shell.warn(f"The log was replaced, and its seq has gone back from {cursor}. Following it from its start.")
            cursor = 0
        await printer.show(search.between(log, cursor, last, on_gap))


class _Printer:
    def __init__(self, shell: Shell, bodies: bool) -> None:
        self.count = 0
        self._shell, self._bodies = shell, bodies
        self._had_body: set[str] = set()

    async def show(self, lines: Iterable[Json]) -> None:
        """With bodies, the first line shown of each message carries its `body`."""
        source = iter(lines)
        while page := list(itertools.islice(source, _PAGE_LINES)):
            self.count += len(page)
            wanting = [index for index, line in enumerate(page) if self._bodies and self._is_first(line)]
            shown = 0
            while wanting:  # a few at a time, since each may be large
                texts = await self._shell.owl.call("bodies", ids=[page[index]["message_id"] for index in wanting])
                for index, text in zip(wanting, texts, strict=False):
                    self._shell.report([*page[shown:index], page[index] | {"body": text}], _plain)
                    shown = index + 1
                del wanting[: len(texts)]
            self._shell.report(page[shown:], _plain)

    def _is_first(self, line: Json) -> bool:
        if not (message_id := line.get("message_id")) or message_id in self._had_body or line["event"] == "refused":
            return False
        if len(self._had_body) >= _BODIES_REMEMBERED:
            self._had_body.clear()
        self._had_body.add(message_id)
        return True


def _plain(line: Json) -> str:
    """One line, whatever its names hold. A body follows behind a margin, so that it cannot pose as a line."""
    words = [f"{line['seq']:>6}", line["at"], f"{line['event']:20}"]
    if "to" in line:
        words += [line["message_id"], f"{line.get('from', '?')} -> {line['to']}"]
        details = [name for name in _DELIVERY_DETAILS if name in line]
    else:
        details = [name for name in line if name not in _SAID_ELSEWHERE]
    words += [f"{name}={_spell(line[name])}" for name in details if line[name] not in (None, "", [])]
    if said := explain(line):
        words.append(f"({said})")
    text = "  ".join(word if word.isprintable() else one_line(word, len(word)) for word in words).rstrip()
    if "body" not in line:
        return text
    if line["body"] is None:
        return f"{text}\n        (the outbox no longer keeps its body)"
    return text + "".join(f"\n      | {part}" for part in line["body"].removesuffix("\n").split("\n"))


def explain(line: Json) -> str:
    """A line's error or reason."""
    error = line.get("error")
    if isinstance(error, dict):
        return f"{error.get('code')}: {error.get('message')}"
    return str(error or line.get("reason") or "")


def _spell(value: object) -> str:
    return value if isinstance(value, str) and " " not in value else orjson.dumps(value).decode()
