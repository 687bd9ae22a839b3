"""A message's stages: its lines in this node's delivery log, and where another node's lines fall among them."""

from axiowl.evidence import reader
from axiowl.evidence.logfile import LogFile
from axiowl.model import LOCAL, Json, State
from axiowl.outbox.message import Message

ROTATED, UNWRITTEN = "rotated_away", "not_yet_written"
"""Events that stand in for a line that cannot be read."""
_RECENT_BYTES = 32 * 2**20


def trails(log: LogFile, messages: list[Message], written: int) -> list[list[Json]]:
    """Each message's lines, with a stand-in for each that is missing. `written` is the log's last seq."""
    seqs = [list(map(int, message.trail.split())) for message in messages]
    found = reader.find(log, (seq for trail in seqs for seq in trail))

    def line(message: Message, seq: int) -> Json:
        if seq in found and found[seq].get("message_id") == message.id:
            return found[seq]
        return {"seq": seq, "at": None, "event": UNWRITTEN if seq > written else ROTATED, "message_id": message.id}

    return [[line(message, seq) for seq in trail] for message, trail in zip(messages, seqs, strict=True)]


def recent_lines(log: LogFile, message_id: str) -> list[Json]:
    """For an id that the outbox does not have, such as a refused send's. Nothing says where its lines are."""
    needle = f'"message_id":"{message_id}"'.encode()
    lines = map(reader.parse, reader.lines_back(log, lambda data: needle in data, budget=_RECENT_BYTES))
    return [line for line in lines if line and line.get("message_id") == message_id][::-1]


def merged(here: list[Json], there: list[Json], node: str, *, began_here: bool) -> list[Json]:
    """Both nodes' lines in order of cause, since their clocks may disagree.

    The receiver's lines follow the origin's handoff, and each comes before the origin's report of its state. Each
    stage gets its `node`, and a `position` that sorts it among all of this node's lines.
    """
    ours, theirs = [line | {"node": LOCAL} for line in here], [line | {"node": node} for line in there]
    # A far origin's `replied` is the reply's arrival there, and that has its place among the reply's own stages.
    origin, receiver = (ours, theirs) if began_here else ([e for e in theirs if e["event"] != State.REPLIED], ours)
    crossed = 1 + max((index for index, line in enumerate(origin) if line["event"] == "handoff_started"), default=0)
    stages: list[Json] = origin[:crossed]
    reported = 0
    for line in origin[crossed:]:
        states = [each.get("state") for each in receiver[reported:]]
        if (state := line.get("state")) and state in states:
            upto = reported + states.index(state) + 1
            stages += receiver[reported:upto]
            reported = upto
        stages.append(line)
    stages += receiver[reported:]
    position = here[0]["seq"] - 0.25
    for stage in stages:
        stage["position"] = stage["seq"] if stage["node"] == LOCAL else position
        if stage["node"] == LOCAL:
            position = stage["seq"] + 0.25
    return stages
