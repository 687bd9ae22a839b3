"""Reading text as people save it, and replacing a file so that a crash leaves the old or the new one whole."""

import codecs
import contextlib
import errno
import math
import os
import stat
import sys
import tempfile
import time
from pathlib import Path

from axiowl.errors import AxiOwlError

Stamp = tuple[int, int, int] | None

_TEMPORARY = ".axiowl-"
_SAVE_SECONDS = 2.0


def stamp(path: str | Path) -> Stamp:
    """A value that changes whenever the file does; None while it is missing."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_mtime_ns, info.st_size


def age(known: Stamp) -> float:
    """Seconds since that file was written. Infinite if it is missing or dated ahead."""
    seconds = (time.time_ns() - known[1]) / 1e9 if known else math.inf
    return seconds if seconds > -1 else math.inf


def is_half_saved(known: Stamp) -> bool:
    """Many programs save by emptying a file and then writing it."""
    return bool(known and not known[2] and age(known) < _SAVE_SECONDS)


def can_read(path: str) -> bool:
    """A file's stamp does not change when its mode or owner is put right, or when a program lets go of it."""
    try:
        with open(path, "rb") as file:
            file.read(1)
    except OSError:
        return False
    return True


def encoding_of(start: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16, as PowerShell and Excel write."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def decode(data: bytes, name: str) -> str:
    encoding = encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise AxiOwlError(
            "bad_encoding", f"{name}, line {line}: this is not UTF-8 text.", "Save it as UTF-8."
        ) from None


def replace(path: str | Path, data: bytes, *, unless_changed_from: Stamp = None) -> Stamp:
    """Write, sync and rename, keeping the file's mode and any symlink to it. Returns the new file's stamp.

    Returns None, and changes nothing, if the file no longer has the stamp `unless_changed_from`.
    """
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    descriptor, temporary = tempfile.mkstemp(dir=folder, prefix=_TEMPORARY)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
        written = stamp(temporary)
        if unless_changed_from and stamp(target) != unless_changed_from:
            return None
        rename(temporary, target)
    finally:
        Path(temporary).unlink(missing_ok=True)
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return written


def sweep(folder: str) -> None:
    """Delete what `replace` left when it was killed. Only for a folder in which no one else is replacing a file."""
    for leftover in Path(folder).glob(f"{_TEMPORARY}*"):
        with contextlib.suppress(OSError):
            leftover.unlink()


def rename(source: str, target: str) -> None:
    """Windows refuses while a reader has either file open, so try for a second there."""
    for _ in range(20 if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    return os.replace(source, target)


def cannot_write(path: str, error: OSError) -> AxiOwlError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return AxiOwlError("storage_full", f"The disk that holds {path} is full.", "Free some space, then try again.")
    hint = "Make it writable, and close any program that holds it open."
    return AxiOwlError("storage_failed", f"{path} cannot be written: {error.strerror}.", hint)
