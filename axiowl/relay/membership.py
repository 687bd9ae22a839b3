"""What a node needs to reach its fleet, kept in registry/fleet.json, and the names that a fleet uses on its server."""

import importlib
import ipaddress
import os
import re
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import LOCAL

STREAM, BUCKET = "AXIOWL", "axiowl"
MAIL, LIVE, NEWS = "axiowl.mail", "axiowl.live", "axiowl.news"
"""The first two go on with `.TO.FROM`, and the third with `.FROM`."""
BUCKET_STREAM, KEYS = f"KV_{BUCKET}", f"$KV.{BUCKET}"
_IS_NAME = re.compile(r"[a-z0-9_-]{1,63}").fullmatch


class Membership(NamedTuple):
    name: str
    servers: list[str]
    creds: str = ""
    nkey: str = ""
    ca: str = ""
    no_tls: bool = False

    def needs_tls(self, server: str) -> bool:
        """Mail is not sent across a network in the clear unless the operator has said so."""
        parts = urlsplit(server)
        return parts.scheme == "tls" or bool(self.ca) or not (self.no_tls or _is_loopback(parts.hostname or ""))


def inbox_of(name: str) -> str:
    return f"_INBOX_{name}"


def is_member_name(name: str) -> bool:
    return bool(_IS_NAME(name)) and name != LOCAL


def checked_member_name(name: str) -> str:
    if not is_member_name(name := name.strip().lower()):
        hint = "Use up to 63 of a-z, 0-9, hyphen and underscore, and not `local`."
        raise AxiOwlError("bad_request", f"{name[:40]!r} cannot be a node's name in a fleet.", hint)
    return name


def checked(name: str, urls: str, creds: str | None, nkey: str | None, ca: str | None, no_tls: bool) -> Membership:
    if creds and nkey:
        raise AxiOwlError("bad_request", "Both --creds and --nkey were given.", "Give one.")
    for path in filter(None, (creds, nkey, ca)):
        if not os.path.isfile(path):
            raise AxiOwlError("bad_file", f"{path} is not a file.", "Give the file's path.")
    servers = [_checked_url(url.strip()) for url in urls.split(",")]
    return Membership(checked_member_name(name), servers, creds or "", nkey or "", ca or "", no_tls)


def load(path: str) -> Membership | None:
    try:
        return Membership(**orjson.loads(Path(path).read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError):
        raise AxiOwlError("bad_file", f"{path} cannot be read.", "Run `axiowl node join` again.") from None


def save(path: str, membership: Membership | None) -> None:
    try:
        if membership:
            files.replace(path, orjson.dumps(membership._asdict(), option=orjson.OPT_INDENT_2))
        else:
            Path(path).unlink(missing_ok=True)
    except OSError as error:
        raise files.cannot_write(path, error) from None


def import_carrier() -> ModuleType:
    importlib.invalidate_caches()  # the extra may have been installed since the broker started
    try:
        return importlib.import_module("axiowl.relay.nats")
    except ImportError:
        hint = "Install it with `pip install 'axiowl[nats]'`, in the environment that AxiOwl runs from."
        raise AxiOwlError("unsupported", "Fleets need the `nats` extra, which is not installed.", hint) from None


def _checked_url(url: str) -> str:
    hint = "Write it as nats://HOST:4222, and give credentials in a file with --creds or --nkey."
    try:
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        if parts.scheme in ("nats", "tls") and parts.hostname and "@" not in parts.netloc:
            return f"{parts.scheme}://{parts.netloc}" + ("" if parts.port else ":4222")
    except ValueError:
        pass
    raise AxiOwlError("bad_request", "That is not a server's address, or it holds a password.", hint)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
