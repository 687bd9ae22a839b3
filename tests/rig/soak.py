"""Numbered mail between nodes while something keeps breaking, and the count of what arrived."""

import time

import psutil

import axiowl
from tests.rig.home import until


def drain(home, mailbox, count, timeout=120):
    """The next `count` messages of a mailbox, or more if more have come."""
    mail = []
    with axiowl.Client(home.root) as owl:
        until(
            lambda: mail.extend(owl.inbox(mailbox, wait=1)) or len(mail) >= count,
            timeout,
            lambda: f"{len(mail)} of {count} reached {mailbox}",
        )
    return mail


def soak(origin, far, node, messages, faults, targets=4):
    """Send in as many bursts as there are faults, with one while each burst is crossing. Asserts that all came once."""
    names = [f"soak-{number}" for number in range(targets)]
    for name in names:
        far.run("create", "--provider", "mailbox", "--name", name)
        far.run("registry", "expose", name)
    origin.run("discover", f"@{node}")
    mail = [{"to": f"{names[n % targets]}@{node}", "body": f"{n} {'x' * 1000}"} for n in range(messages)]
    ids = []
    with axiowl.Client(origin.root) as owl:
        for turn, fault in enumerate(faults):
            burst = mail[turn * messages // len(faults) : (turn + 1) * messages // len(faults)]
            ids.extend(receipt.message_id for receipt in owl.send_many(burst))
            time.sleep(turn % 5 * 0.004)  # so that faults fall in different phases
            fault()
            until(lambda: owl.status(ids[-1]).state != "accepted_by_axiowl", 120, lambda: owl.status(ids[-1]).reason)
        for number, name in enumerate(names):
            arrived = drain(far, name, len(ids[number::targets]))
            assert [each.message_id for each in arrived] == ids[number::targets]
            assert [each.body for each in arrived] == [each["body"] for each in mail[number::targets]]
        until(lambda: not owl.call("status")["counts"]["waiting"], 120)
        assert {status["state"] for status in owl.call("statuses", ids=ids)} == {"seen"}
    assert not far.json("status")["counts"]["waiting"]


def killer(home):
    """A fault that kills the home's broker with no delay to look for it first."""

    def kill():
        with axiowl.Client(home.root) as owl:
            broker = psutil.Process(owl.call("status")["broker_pid"])
        broker.kill()

    return kill
