"""Keep a small state root of today's format in tests/state_roots/, for every later version's tests to open.

.venv/bin/python scripts/keep_state_root.py

Run it once for each new migration. A root that was released is never made again.
"""

import json
import re
import shutil
import socket
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from axiowl.outbox.database import migrations
from tests.rig.home import Home
from tests.rig.puppet import Puppets
from tests.rig.wheels import CHECKOUT

KEPT = ("config.toml", "outbox.db", "registry/agents.tsv", "logs/delivery.jsonl", "logs/events.jsonl")
SETTINGS = {"node.id": "kept", "retention.messages": "36500d", "expiry.session": "0", "delivery.confirm_within": "0.2"}
"""Nothing in the root may age, or name the machine that made it."""
FACTS = ("message_id", "state", "from", "to", "run_id")


def fill(home):
    """One message in each state that lasts. Returns their ids."""
    puppets = Puppets(home)
    for key, value in SETTINGS.items():
        home.run("config", "set", key, value)
    home.run("registry", "add-agent", "--provider", "mailbox", "--name", "worker", "--session-id", "worker-1")
    home.run("registry", "alias", "worker", "w")
    question = home.send("worker", "ready?", "--run-id", "run-1", "--key", "once")
    home.run("inbox", "--as", "worker")
    ids = [question, home.json("reply", question, "--body", "yes: é🦉\r\n")["message_id"]]
    home.run("cancel", cancelled := home.send("worker", "cancelled"))
    home.reaches(expired := home.send("worker", "expired", "--expires", "0.1"), "expired")
    ids += [cancelled, expired]
    modes = {"ok": "seen", "refuse": "failed", "swallow": "uncertain", "hold": "held", "busy": "accepted_by_axiowl"}
    for mode, state in modes.items():
        reach = "on_resume" if mode == "hold" else "wakes_now"
        ids.append(home.send(puppets.set(mode, mode=mode, reach=reach), f"for {mode}"))
        home.reaches(ids[-1], state)
    return ids


def main():
    folder = CHECKOUT / "tests" / "state_roots" / f"format_{len(migrations())}"
    with Home() as home:
        statuses = [home.json("status", each, status=None) for each in fill(home)]
        expected = {
            "messages": [{name: status[name] for name in FACTS} for status in statuses],
            "inbox": [mail["body"] for mail in home.lines("inbox", "--peek")],
        }
        home.run("broker", "stop")
        for name in KEPT:
            data = (home.root / name).read_bytes()
            private = (home.path.name, CHECKOUT.as_posix()[1:], socket.gethostname())
            if found := re.search(rf"\b({'|'.join(map(re.escape, private))})\b".encode(), data):
                sys.exit(f"{name} names this machine, or a path on it: {data[found.start() - 80 : found.end() + 80]}")
        shutil.rmtree(folder, ignore_errors=True)
        for name in KEPT:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(home.root / name, folder / name)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    print(f"Kept {folder.relative_to(CHECKOUT)}")


if __name__ == "__main__":
    main()
