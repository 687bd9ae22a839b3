"""A fleet's keys, and the server permissions that tie each key to one node's subjects."""

import json
import os
from pathlib import Path

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.relay import membership
from axiowl.relay.membership import BUCKET_STREAM, KEYS, LIVE, MAIL, NEWS, STREAM, inbox_of

ADMIN_KEY, ACCOUNT_FILE, SERVER_FILE = "admin.seed", "axiowl.conf", "nats-server.conf"
_HEADING = "# Written by `axiowl fleet keys`, from the keys in this folder. It holds no secret.\n"


def permissions(node: str) -> dict[str, dict[str, list[str]]]:
    """A node may write only to subjects that end in its name, and read only through its own consumer and inbox."""
    consumer = f"{STREAM}.{node}"
    api = ["INFO", f"STREAM.INFO.{BUCKET_STREAM}", f"STREAM.MSG.GET.{BUCKET_STREAM}"]
    api += [f"CONSUMER.{verb}.{consumer}" for verb in ("INFO", "DELETE", "MSG.NEXT")]
    api += [f"CONSUMER.CREATE.{consumer}.{MAIL}.{node}.*"]
    own = [f"{prefix}.{node}" for prefix in (f"{MAIL}.*", f"{LIVE}.*", NEWS, KEYS)]
    return {
        "publish": {"allow": [*own, f"$JS.ACK.{consumer}.>", *(f"$JS.API.{each}" for each in api)]},
        "subscribe": {"allow": [f"{LIVE}.{node}.*", f"{NEWS}.*", f"{inbox_of(node)}.>"]},
    }


def write(folder: Path, nodes: list[str]) -> list[Path]:
    """Make the keys that are missing, and the server's files for every key in the folder. Returns what it wrote."""
    nats, written = membership.import_carrier(), []
    keys = [folder / ADMIN_KEY, *(folder / f"{membership.checked_member_name(node)}.nk" for node in nodes)]

    def user(path: Path) -> str:
        try:
            return f'"nkey": "{nats.public_key(path.read_bytes())}"'
        except (ValueError, IndexError, nats.nkeys.NkeysError):
            raise AxiOwlError("bad_file", f"{path} is not an nkey seed.", "Move it out of the folder.") from None

    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        for path in keys:
            if not path.exists():
                files.replace(path, nats.new_key() + b"\n")
                written.append(path)
        users = [f"    {{{user(keys[0])}}}\n"]
        for path in sorted(folder.glob("*.nk")):
            allowed = json.dumps(permissions(membership.checked_member_name(path.stem)))
            users.append(f'    {{{user(path)}, "permissions": {allowed}}}\n')
        account = f"accounts: {{ AXIOWL: {{\n  jetstream: enabled\n  users: [\n{''.join(users)}  ]\n}} }}\n"
        files.replace(folder / ACCOUNT_FILE, (_HEADING + account).encode())
        written.append(folder / ACCOUNT_FILE)
        if not (folder / SERVER_FILE).exists():
            files.replace(folder / SERVER_FILE, Path(__file__).with_name(SERVER_FILE).read_bytes())
            written.append(folder / SERVER_FILE)
    except OSError as error:
        raise files.cannot_write(str(error.filename or folder), error) from None
    return written
