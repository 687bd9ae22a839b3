"""Sessions of a provider that does as it is told, for testing the broker apart from any vendor.

Modes: ok; busy; hold (for the operator); broken (the edge raises); refuse; drop (acknowledged, provably lost);
swallow (acknowledged, no trace); hang_up (read, then no answer); put_off (not now, said only once the handoff
has begun); hang (read, then never returns);
stuck (in a thread, which nothing can cancel); slow (a handoff long enough to be killed in); opaque (slow, and cannot
be asked afterwards); quoting (raises with the text); cancelled (raises CancelledError); typing (put off at the
last moment).
"""

import json
import os
from pathlib import Path


class Puppets:
    def __init__(self, home):
        """Before the home's broker starts."""
        self._folder = home.path / "puppet"
        self._folder.mkdir(exist_ok=True)
        paths = [str(Path(__file__).with_name("puppet_site")), home.env.get("PYTHONPATH")]
        home.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def set(self, session_id, **changes):
        """Make or change a session: its title, mode, reach or problem."""
        path = self._folder / f"{session_id}.json"
        state = json.loads(path.read_text()) if path.exists() else {"title": session_id, "mode": "ok"}
        path.with_suffix(".new").write_text(json.dumps(state | changes))
        path.with_suffix(".new").replace(path)
        return session_id

    def set_clock(self, seconds_ahead):
        """Step the broker's wall clock. The first call must come before the broker starts."""
        (self._folder / "clock.new").write_text(str(seconds_ahead))
        (self._folder / "clock.new").replace(self._folder / "clock")

    def handed(self, session_id):
        """The id of every handoff, kept or not, in order."""
        return [entry["id"] for entry in self._entries(session_id, "handed")]

    def texts(self, session_id):
        return [entry["text"] for entry in self._entries(session_id, "transcript")]

    def _entries(self, session_id, suffix):
        path = self._folder / f"{session_id}.{suffix}"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
