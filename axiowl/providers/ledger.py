"""Changing a file that is not ours, with a note of what undoing that will need.

The ledger holds a few notes for each file, and the folders that had to be made. It never holds a copy to put back:
the user and the vendor go on editing the file, and their edits must outlive ours.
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
    """Also removes the folders that were made for this file, once they are empty."""
    for _ in range(_TRIES):
        with _as_bad_file(path):
            target, stamp, old, ledger = path.resolve(), files.stamp(path), read(path), _load()
            new = change(old, ledger["files"].setdefault(os.path.abspath(path), {}))
            if new != old and not _write(target, new, stamp):
                continue
            for folder in target.parents:
                if str(folder) in ledger["folders"]:
                    with contextlib.suppress(OSError):
                        folder.rmdir()
            ledger["folders"] = [folder for folder in ledger["folders"] if os.path.exists(folder)]
            _save(ledger)
            return
    raise _restless(path)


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
        ledger = json.loads(read(_path()) or '{"files": {}, "folders": []}')
        return {"files": dict(ledger["files"]), "folders": list(ledger["folders"])}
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
