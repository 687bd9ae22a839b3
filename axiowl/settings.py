"""Every limit and switch, with its default and its reason. `config.toml` names a field `a_b` as `b` in table `[a]`."""

import dataclasses
import difflib
import math
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from axiowl.errors import AxiOwlError

MAX_BODY_BYTES = 4_000_000
"""The highest that `body.max_bytes` may be set: an escaped body of this size still fits a frame."""
_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TRUTH = {"true": True, "yes": True, "y": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "n": False, "off": False, "0": False}


@dataclass(frozen=True, slots=True)
class Settings:
    """Floats are durations in seconds."""

    body_max_bytes: int = 1_000_000
    # Unread mail counts, so that a reader who never comes cannot fill the disk.
    backlog_messages: int = 200_000
    backlog_bytes: int = 500_000_000
    backlog_total_bytes: int = 8_000_000_000
    # An instruction a day old is likely to be wrong by now. 0 is never.
    expiry_session: float = 86_400.0
    expiry_mailbox: float = 0.0
    retention_messages: float = 30 * 86_400.0
    retention_log_bytes: int = 64_000_000
    retention_log_files: int = 8
    # Two agents that answer everything spend their user's money until something stops them.
    brake_hops: int = 30
    brake_window: float = 600.0
    brake_total_hops: int = 200
    brake_memory: float = 3_600.0
    # How long a provider may show no trace of a message that it took, before that is called uncertain.
    delivery_confirm_within: float = 30.0
    # The longest that one call to an edge may take before the handoff, and after it (a headless turn).
    delivery_prepare_timeout: float = 120.0
    delivery_handoff_timeout: float = 3_600.0
    delivery_max_drops: int = 3
    # Each delivery may start a vendor's program of several hundred megabytes.
    delivery_per_provider: int = 16
    discovery_timeout: float = 10.0
    wake_unrestricted: bool = False
    remote_enabled: bool = False
    node_id: str = field(default_factory=lambda: socket.gethostname().partition(".")[0].lower())
    broker_tcp: bool = False
    broker_max_connections: int = 4_000


KEYS = {
    (f.name if f.name == "wake_unrestricted" else f.name.replace("_", ".", 1)): f for f in dataclasses.fields(Settings)
}


def body_too_large(limit: int, whose: str = "`body.max_bytes`") -> AxiOwlError:
    hint = "Nothing was sent or cut. Put the text in a file and send its path."
    return AxiOwlError("body_too_large", f"The body is over the limit of {limit:,} bytes ({whose}).", hint, limit=limit)


def body_over_any_limit() -> AxiOwlError:
    """For a caller that refuses a body without knowing the broker's setting."""
    return body_too_large(MAX_BODY_BYTES, "the most that `body.max_bytes` can be")


def parse_duration(text: str | float) -> float:
    """Seconds in `90`, `90s`, `10m`, `2h` or `30d`."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|[smhd]?)\s*", str(text).lower())
    if not match or not math.isfinite(float(match[1])):
        raise AxiOwlError("bad_request", f"{str(text)[:40]!r} is not a duration.", "Write it as 90, 90s, 10m or 2h.")
    return float(match[1]) * _UNITS[match[2]]


def parse_truth(text: str) -> bool | None:
    return _TRUTH.get(text.strip().lower())


def parse_setting(key: str, value: object) -> Any:
    """A setting's value, from TOML or as typed."""
    if key not in KEYS:
        near = difflib.get_close_matches(key, KEYS, n=1)
        hint = f"Did you mean {near[0]}?" if near else "`axiowl config get` lists them."
        raise AxiOwlError("bad_request", f"There is no setting named {key!r}.", hint)
    kind, text = KEYS[key].type, str(value).strip()
    if kind is float:
        return parse_duration(text)
    if kind is bool and (truth := parse_truth(text)) is not None:
        return truth
    highest = MAX_BODY_BYTES if key == "body.max_bytes" else 2**62
    if kind is int and re.fullmatch(r"[0-9]{1,18}", text) and 0 < int(text) <= highest:
        return int(text)
    if kind is str and re.fullmatch(r"[\w.-]{1,63}", text) and text.lower() != "local":
        return text
    number = f"a whole number from 1 to {highest:,}" if key == "body.max_bytes" else "a whole number above 0"
    wanted = "true or false" if kind is bool else number if kind is int else "a one-word name other than `local`"
    raise AxiOwlError("bad_request", f"{key} cannot be {text[:40]!r}.", f"It takes {wanted}.")


def flatten(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name.lower()}.")
        else:
            yield prefix + name.lower(), value
