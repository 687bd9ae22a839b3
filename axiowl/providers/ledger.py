"""Changing a file that is not ours, with a note of what undoing that will need.

The ledger holds a few notes for each file, the folders that had to be made, and where each vendor was wired. Undoing
never puts back a copy of a shared file: the user and the vendor go on editing it, and their edits must outlive ours.
"""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.host.paths import StateRoot

Notes = dict[str, Any]
Change = Callable[[bytes | None, Notes], bytes | None]
"""From a file's bytes to its new ones, None being no file. It updates the notes in place, and may be run again."""

Variables = dict[str, str | None]
"""Those that say where a vendor keeps its files. None is one that is not set."""

_TRIES = 5
_root: ContextVar[StateRoot] = ContextVar("ledger_root")


@contextlib.contextmanager
def kept_in(root: StateRoot) -> Iterator[None]:
    """Steps run in this block use this state root's ledger, in place of the default root's."""
    token = _root.set(root)
    try:
        yield
    finally:
        _root.reset(token)


def state_root() -> StateRoot:
    return _root.get(None) or StateRoot()


def read(path: Path) -> bytes | None:
    with _as_bad_file(path):
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None


def notes_on(path: Path) -> Notes:
    return dict(_load()["files"].get(os.path.abspath(path), {}))


def homes_of(vendor: str) -> list[Variables]:
    return list(_load()["homes"].get(vendor, []))


def note_home(vendor: str, variables: Variables) -> None:
    ledger = _load()
    if variables not in (homes := ledger["homes"].setdefault(vendor, [])):
        homes.append(variables)
        _save(ledger)


def apply(path: Path, change: Change) -> None:
    """The notes reach the disk before the file does, so no crash leaves a change that cannot be undone."""
    for _ in range(_TRIES):
        with _as_bad_file(path):
            target, stamp, old, before = path.resolve(), files.stamp(path), read(path), _load()
            ledger = copy.deepcopy(before)
            new = change(old, ledger["files"].setdefault(os.path.abspath(path), {}))
            if new == old:
                return
            ledger["folders"] += [str(folder) for folder in target.parents if not folder.exists()]
            _save(ledger)
            is_written = False
            try:
                is_written = _write(target, new, stamp)
            finally:
                if not is_written:
                    _save(before)
            if is_written:
                return
    raise _restless(path)


def undo(path: Path, change: Change) -> None:
    for _ in range(_TRIES):
        with _as_bad_file(path):
            target, stamp, old, ledger = path.resolve(), files.stamp(path), read(path), _load()
            new = change(old, ledger["files"].setdefault(os.path.abspath(path), {}))
            if new == old or _write(target, new, stamp):
                _save(ledger)
                remove_empty_folders()
                return
    raise _restless(path)


def remove_empty_folders() -> None:
    """Of those that were made for a file."""
    ledger = _load()
    for folder in sorted(ledger["folders"], key=len, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    if (left := list(filter(os.path.exists, ledger["folders"]))) != ledger["folders"]:
        _save(ledger | {"folders": left})


def _write(target: Path, data: bytes | None, stamp: files.Stamp) -> bool:
    """False if someone else has written the file since it had this stamp."""
    if files.stamp(target) != stamp:
        return False
    if stamp and not os.access(target, os.W_OK):  # a rename would get around that
        raise AxiOwlError("bad_file", f"{target} is read-only.", "Make it writable, then run this again.")
    if data is None:
        target.unlink()
        return True
    target.parent.mkdir(parents=True, exist_ok=True)
    return files.replace(target, data, unless_changed_from=stamp) is not None


def _path() -> Path:
    return Path(state_root().join("setup", "ledger.json"))


def _load() -> dict[str, Any]:
    try:
        ledger = json.loads(read(_path()) or '{"files": {}, "folders": [], "homes": {}}')
        return {"files": dict(ledger["files"]), "folders": list(ledger["folders"]), "homes": dict(ledger["homes"])}
    except (ValueError, KeyError, TypeError):
        hint = "Delete it. `axiowl setup --remove` then takes out only what names this state root."
        raise AxiOwlError("bad_file", f"{_path()} is damaged.", hint) from None


def _save(ledger: dict[str, Any]) -> None:
    state_root().create()
    noted = {path: notes for path, notes in ledger["files"].items() if notes}
    files.replace(_path(), json.dumps(ledger | {"files": noted}, indent=1).encode())


@contextlib.contextmanager
def _as_bad_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Make it a file that you can read and write, then run this again."
        raise AxiOwlError("bad_file", f"{path}: {error.strerror}.", hint) from error


def _restless(path: Path) -> AxiOwlError:
    return AxiOwlError("bad_file", f"{path} keeps changing.", "Close the program that writes it, then run this again.")
