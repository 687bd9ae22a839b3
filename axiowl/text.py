"""Keeping other people's text harmless: names on one line, and no control character raw on a terminal."""

import re
import unicodedata

NAME_CHARACTERS = 200
_CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_UNPRINTABLE = re.compile(f"[{_CONTROLS}]")
_GAPS = re.compile(f"[\\s{_CONTROLS}]+")


def one_line(text: str, limit: int = NAME_CHARACTERS) -> str:
    """A title as a name: no line breaks, tabs or controls, and not too long to show."""
    if not (text := text[: limit * 4]).isprintable() or "  " in text:
        text = _GAPS.sub(" ", text)
    return text.strip()[:limit].rstrip()


def fold(name: str) -> str:
    """Equal for names that differ only in case, Unicode form or spacing."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return " ".join(name.lower().split())


def printable(text: str) -> str:
    """Controls other than newline and tab, spelled as escapes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def printable_json(text: str) -> str:
    """The same JSON, with the controls that an encoder leaves raw escaped too."""
    if text.isascii() and "\x7f" not in text:
        return text
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
