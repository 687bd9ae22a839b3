"""Shell completion of agent names. It reads the registry itself: a Tab should never start a broker.

A name can be a session's title, which a model wrote. Typer's bash script globs what it is given and inserts it
unquoted, and its zsh script evaluates it. So the scripts and the quoting are ours, behind typer's own options.
"""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from typer import _completion_shared
from typer._click.shell_completion import CompletionItem, ShellComplete, add_completion_class, split_arg_string
from typer._completion_classes import PowerShellComplete

from axiowl.cli.render import address
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot
from axiowl.model import LOCAL, MAILBOX
from axiowl.settings import parse_truth
from axiowl.text import fold, one_line

# Each script passes the line up to the cursor as COMP_WORDS, and reads one candidate from each line of output.
_BASH = """
_axiowl_completion() {
    local name
    COMPREPLY=()
    while IFS= read -r name; do
        [[ $name ]] && COMPREPLY+=("$name")
    done < <(env COMP_WORDS="${COMP_LINE:0:COMP_POINT}" COMP_REPLACED="$2" _AXIOWL_COMPLETE=complete_bash axiowl)
}
complete -o default -F _axiowl_completion axiowl
"""
_ZSH = """
#compdef axiowl
_axiowl_completion() {
    local -a names
    names=(${(f)"$(env COMP_WORDS="${words[1,CURRENT]}" _AXIOWL_COMPLETE=complete_zsh axiowl)"})
    compset -P 1 '--*='
    compadd -M 'm:{[:lower:][:upper:]}={[:upper:][:lower:]}' -a names || _files
}
compdef _axiowl_completion axiowl
if [[ $funcstack[1] == _axiowl ]]; then _axiowl_completion; fi
"""
_FISH = """
function _axiowl_completion
    env COMP_WORDS=(commandline -cp | string collect) _AXIOWL_COMPLETE=complete_fish axiowl | string match -r '.+'
    or __fish_complete_path (commandline -ct)
end
complete --command axiowl --no-files --arguments '(_axiowl_completion)'
"""


def complete_agent(typed: str, wanted: str) -> list[str]:
    """Names that start with `typed`. Those that cannot start with `wanted`, in any case, may be left out."""
    from axiowl.registry import tsv
    from axiowl.registry.agents import Registry

    path, names = StateRoot().agents, {MAILBOX}
    try:
        sheet = tsv.parse(Path(path).read_bytes(), path, Registry.required)
    except (OSError, AxiOwlError):
        sheet = tsv.Sheet([])
    starts_a_word = re.compile(r"\b" + re.split(r"\W", fold(wanted))[0]).search
    likely = (line for line in sheet.lines.values() if starts_a_word(line.lower()) or not line.isascii())
    for row in (sheet.cells(line) for line in likely if not line.startswith("# ")):
        if parse_truth(row.get("enabled") or "true") and all(map(row.get, Registry.required)):
            node = one_line(row.get("node_id", "")).lower() or LOCAL
            own = [row["display_name"], *row.get("aliases", "").split(",")]
            names.update(address(name, node) for name in map(one_line, own) if name)
    return sorted(name for name in names if name.startswith(typed))


def replace_typers_scripts() -> None:
    """Call this once the command is built, since building it registers typer's."""
    for shell in (_Bash, _Zsh, _Fish):
        add_completion_class(shell, shell.name)
        _completion_shared._completion_scripts[shell.name] = shell.source_template
    for name in ("powershell", "pwsh"):
        add_completion_class(_PowerShell, name)


class _Zsh(ShellComplete):
    """The shell quotes what it inserts."""

    name, source_template = "zsh", _ZSH

    def source_vars(self) -> dict[str, Any]:
        return {}

    def get_completion_args(self) -> tuple[list[str], str]:
        *before, typed = _words(os.environ["COMP_WORDS"])
        if before[1:2] == ["--home"] and before[2:]:
            os.environ["AXIOWL_HOME"] = before[2]
        return before[1:], typed

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """Typer keeps only exact prefixes, but names match regardless of case."""
        option = _option_in(incomplete)
        if not option and incomplete.startswith("-"):
            return super().get_completions(args, incomplete)
        typed = self.ctx_args["obj"] = incomplete[len(option) :]
        everything = super().get_completions(args, option)
        exact, folded = [item for item in everything if item.value.startswith(typed)], fold(typed)
        return exact or [item for item in everything if fold(item.value).startswith(folded)]

    def format_completion(self, item: CompletionItem) -> str:
        return str(item.value)


class _Fish(_Zsh):
    name, source_template = "fish", _FISH

    def complete(self) -> str:
        args, typed = self.get_completion_args()
        names = [item.value for item in self.get_completions(args, typed)]
        # Fish 3.6 leaves a leading tilde unquoted, to be expanded as a home folder.
        return "\n".join(_option_in(typed) + name for name in names if not name.startswith("~"))


class _Bash(_Zsh):
    """Readline inserts text as it is, and replaces only what follows an open quote or a `:`, `=` or `@`."""

    name, source_template = "bash", _BASH

    def complete(self) -> str:
        args, typed = self.get_completion_args()
        stays = os.environ["COMP_WORDS"].removesuffix(os.environ.get("COMP_REPLACED", typed))
        kept, quote = len(_words(stays)[-1]), _open_quote(stays)
        words = (_option_in(typed) + item.value for item in self.get_completions(args, typed))
        return "\n".join(_for_readline(word[kept:], quote) for word in words)


class _PowerShell(PowerShellComplete):
    def format_completion(self, item: CompletionItem) -> str:
        """It reads curly quotes as straight ones, and typer's script cuts each line at `:::`."""
        if not re.fullmatch(r"[\w-]+", item.value):
            item.value = "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", item.value.partition(":::")[0]) + "'"
        return super().format_completion(item)


def _words(line: str) -> list[str]:
    """Unquoted. The last is the word that is being typed, which may be empty."""
    *before, last = split_arg_string(line + "\0")
    return [*before, last[:-1]]


def _option_in(word: str) -> str:
    """The `--to=` of `--to=name`."""
    return found[0] if (found := re.match(r"--[\w-]+=", word)) else ""


def _open_quote(line: str) -> str:
    for quote in ("", "'"):
        try:
            shlex.split(line + quote)
        except ValueError:
            continue
        return quote
    return '"'


def _for_readline(text: str, quote: str) -> str:
    if not quote:
        return re.sub(r"[^\w@%+=:,./\x80-\U0010ffff-]", r"\\\g<0>", text)
    if quote == '"':
        text = re.sub(r'[$`"\\]', r"\\\g<0>", text)
    loose = "'" if quote == "'" else "!"  # what can be escaped only outside these quotes
    text = text.replace(loose, f"{quote}\\{loose}{quote}")
    # Readline takes a quote at either end for the word's own.
    return quote * text.startswith(quote) + text + quote * text.endswith(quote)
