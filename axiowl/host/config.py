"""`config.toml`: read again whenever it changes, and edited without losing its comments."""

import re
import tomllib
from pathlib import Path
from typing import Any

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.settings import KEYS, Settings, flatten, parse_setting


class Config:
    """The settings in force. A file that stops parsing keeps the last good ones, and `problem` says why."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamp = files.stamp(path)
        self.settings = read(path)
        self.problem: AxiOwlError | None = None

    def refresh(self) -> bool:
        """Returns whether the file changed."""
        stamp = files.stamp(self._path)
        was_denied = self.problem and isinstance(self.problem.__cause__, OSError)
        if (stamp == self._stamp and not (was_denied and files.can_read(self._path))) or files.is_half_saved(stamp):
            return False
        self._stamp = stamp
        try:
            self.settings, self.problem = read(self._path), None
        except AxiOwlError as error:
            self.problem = error
        return True


def read(path: str) -> Settings:
    return _parse(path, _text(path))


def write(path: str, key: str, typed: str) -> None:
    value = parse_setting(key, typed)
    while True:  # again, if someone saved meanwhile
        stamp, text = files.stamp(path), _text(path)
        _toml(path, text)
        _parse(path, text := _edited(text, key, typed.strip() if isinstance(value, float) else value))
        if files.replace(path, text.encode(), unless_changed_from=stamp):
            return


def _edited(text: str, key: str, value: object) -> str:
    import tomlkit  # only this command pays for it

    def as_spelled(table: Any, name: str) -> str:
        return next((str(each) for each in table if each.lower() == name), name)

    table: Any
    document = table = tomlkit.parse(text)
    name = key
    if "." in key and as_spelled(document, key) not in document:
        heading, name = key.split(".")
        if not isinstance(table := document.setdefault(as_spelled(document, heading), {}), dict):
            return text  # which is then refused, with its line
    table[as_spelled(table, name)] = value
    return tomlkit.dumps(document)


def _text(path: str) -> str:
    try:
        return re.sub(r"\r\n?", "\n", files.decode(Path(path).read_bytes(), path))
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise AxiOwlError("bad_file", f"{path}: {error.strerror}.", "Make it a file that you can read.") from error


def _toml(path: str, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = 'Correct that line. Values other than numbers, true and false take quotes: session = "10m".'
        raise AxiOwlError("bad_file", f"{path}: {error}.", hint) from None


def _parse(path: str, text: str) -> Settings:
    values: dict[str, Any] = {}
    for key, value in flatten(_toml(path, text)):
        try:
            parsed = parse_setting(key, value)
            if KEYS[key].name in values:
                raise AxiOwlError("bad_file", f"{key} is set twice, in different case.", "Delete one.")
        except AxiOwlError as error:
            name = re.escape(key.rpartition(".")[2])
            found = re.search(rf"""(?im)^[ \t]*([\w"']+\.)?["']?{name}["']?[ \t]*=""", text)
            line = text.count("\n", 0, found.start()) + 1 if found else 1
            raise AxiOwlError("bad_file", f"{path}, line {line}: {error.message}", error.hint) from None
        values[KEYS[key].name] = parsed
    return Settings(**values)
