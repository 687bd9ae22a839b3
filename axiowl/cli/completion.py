"""Shell completion of agent names. It reads the registry itself: a Tab should never start a broker."""

from pathlib import Path

from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot
from axiowl.model import LOCAL, MAILBOX
from axiowl.registry import tsv
from axiowl.registry.agents import Registry
from axiowl.settings import parse_truth
from axiowl.text import fold, one_line


def complete_agent(typed: str) -> list[str]:
    path = StateRoot().agents
    try:
        sheet = tsv.parse(Path(path).read_bytes(), path, Registry.required)
    except (OSError, AxiOwlError):
        return [MAILBOX] * MAILBOX.startswith(typed)
    names = []
    for row in map(sheet.cells, sheet.lines.values()):
        if parse_truth(row.get("enabled") or "true"):
            suffix = "" if (node := row.get("node_id") or LOCAL) == LOCAL else f"@{node}"
            own = [row.get("display_name", ""), *row.get("aliases", "").split(",")]
            names += [name + suffix for name in map(one_line, own) if name]
    return sorted({name for name in names if fold(name).startswith(fold(typed))})
