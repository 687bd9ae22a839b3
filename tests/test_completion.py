"""Tab in real shells. A name must reach the command exactly as it is in the registry, whatever it holds."""

import pytest

from tests.rig import programs
from tests.rig.home import until
from tests.rig.terminal import Terminal

EVIL = "evil $(touch ran) `touch ran`; !! * {a,b} \\ \"x\" 'y'"
NAMES = ["Fix the build", EVIL, "'$(touch ran)", "ticket: 12", "猫 café"]
CASES = [
    ("--to fix", "Fix the build"),
    ("--to Fix\\ ", "Fix the build"),
    ("--to ev", EVIL),
    ("--to 'ev", EVIL),
    ('--to "ev', EVIL),
    ("--to \\'", "'$(touch ran)"),
    ("--to=Fi", "--to=Fix the build"),
    ("--to ticket:", "ticket: 12"),
    ("--to far@", "far@box"),
    ("--to 猫", "猫 café"),
    ("--from bos", "boss"),
    ("--stri", "--strict"),
    ("--body-file not", "notes.txt"),
]
SHELLS = {
    "bash": (["--norc"], "source <(axiowl --show-completion)"),
    "zsh": (["-f"], "autoload -Uz compinit; compinit -u; source <(axiowl --show-completion)"),
    "fish": (["--no-config", "--private"], "axiowl --show-completion | source"),
}


def write_registry(home, names):
    rows = [f"{name}\tmailbox\ts{number}" for number, name in enumerate(names)]
    rows += ["chief\tmailbox\tc\tboss", "far\tmailbox\tf\t\tbox", "Fix off\tmailbox\to\t\t\tfalse"]
    (home.root / "registry").mkdir(parents=True)
    heading = "display_name\tprovider\tprovider_session_id\taliases\tnode_id\tenabled"
    (home.root / "registry" / "agents.tsv").write_text("\n".join([heading, *rows]), "utf-8")


def open_shell(home, shell):
    """Its `axiowl` is then a function that adds its last argument to the file `got`."""
    flags, load = SHELLS[shell]
    terminal = Terminal(home, [programs.locate(shell), *flags])
    record = "axiowl() { printf '%s\\n' \"${@: -1}\" >> got; }"
    if shell == "fish":
        record = "function axiowl; printf '%s\\n' $argv[-1] >> got; end"
    terminal.type(f"{load}; {record}; axiowl ready\n")
    until((home.project / "got").exists, what=terminal.screen)
    return terminal


def complete(home, terminal, typed):
    def got():
        return (home.project / "got").read_text("utf-8").splitlines()

    before = len(got())
    terminal.type(f"axiowl send {typed}\t\n")
    return until(lambda: got()[before:], what=terminal.screen)[0]


@pytest.mark.parametrize("shell", [pytest.param(name, marks=pytest.mark.needs("tmux", name)) for name in SHELLS])
def test_tab_inserts_a_name_that_runs_nothing(home, shell):
    write_registry(home, NAMES)
    (home.project / "notes.txt").touch()
    terminal = open_shell(home, shell)
    assert [(typed, complete(home, terminal, typed)) for typed, _ in CASES] == CASES
    assert not (home.project / "ran").exists() and not (home.root / "run").exists()


@pytest.mark.needs("tmux", "bash")
def test_a_name_that_starts_with_a_quote_cannot_close_an_open_one(home):
    """Readline merges it with the quote that was typed."""
    write_registry(home, ["a:'$(touch ran)'", 'b:"$(touch ran)"'])
    terminal = open_shell(home, "bash")
    assert complete(home, terminal, "--to a:'") == "a:'$(touch ran)'"
    assert complete(home, terminal, '--to b:"') == 'b:"$(touch ran)"'
    assert not (home.project / "ran").exists()
