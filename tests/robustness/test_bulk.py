"""What the broker puts off when mail comes in bulk is all there after it is killed."""

from axiowl.outbox.unread import MOST_UNFILED
from tests.rig.home import until

NAMES = ["plain", '100% "sure" %d %b \\', "é🦉"]


def test_filed_and_unfiled_mail_is_counted_and_read_once_and_in_order(home, owl):
    for name in NAMES:
        owl.create("mailbox", name)
    count = MOST_UNFILED // 2 + 100
    receipts = owl.send_many({"to": name, "body": str(number)} for number in range(count) for name in NAMES)
    for receipt in (receipts[0], receipts[-len(NAMES)]):
        owl.cancel(receipt)
    waiting = {name: list(map(str, range(count))) for name in NAMES}
    waiting[NAMES[0]] = waiting[NAMES[0]][1:-1]
    home.kill_broker()

    depths = {agent["display_name"]: agent["waiting"] for agent in home.json("top")["agents"]}
    assert depths == {"mailbox": 0} | {name: len(bodies) for name, bodies in waiting.items()}
    for peek in (True, False):
        assert {name: [mail.body for mail in owl.inbox(name, peek=peek)] for name in NAMES} == waiting
    home.kill_broker()
    assert owl.call("status")["counts"]["waiting"] == 0


def test_lines_that_never_reached_the_log_are_written_as_they_would_have_been(home, owl):
    def send_each():
        options = {"sender": NAMES[1], "run_id": NAMES[1], "receipt_for": NAMES[1]}
        return [owl.cancel(owl.send(name, "x", **options)).message_id for name in NAMES]

    def lines(ids):
        found = [line for line in home.evidence() if line["message_id"] in ids]
        return [{k: v for k, v in line.items() if k not in ("seq", "at", "message_id")} for line in found]

    for name in NAMES:
        owl.create("mailbox", name)
    direct = send_each()
    expected = until(lambda: len(found := lines(direct)) == 4 * len(NAMES) and found)
    assert [line["to"] for line in expected[::4]] == NAMES
    assert all(line["from"] == line["run_id"] == NAMES[1] for line in expected)

    home.run("broker", "stop")  # which syncs the log
    home.run("broker", "start")
    log = home.root / "logs" / "delivery.jsonl"
    log.rename(aside := home.path / "aside")
    log.mkdir()  # which cannot be appended to
    home.run("config", "set", "retention.messages", "0.1")
    late = send_each()
    until(lambda: "error" in home.json("status", direct[-1], status=None))
    assert owl.status(late[-1]).state == "cancelled"
    home.kill_broker()
    log.rmdir()
    aside.rename(log)

    home.run("broker", "start")
    until(lambda: lines(late) == expected, what=lambda: lines(late))
    assert [line["seq"] for line in home.evidence()] == list(range(1, 8 * len(NAMES) + 1))
    until(lambda: "error" in home.json("status", late[-1], status=None))
