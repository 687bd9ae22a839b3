"""Running `claude` itself: to host a closed session for one message, to retitle one, and to start one."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from axiowl.errors import AxiOwlError
from axiowl.host import children
from axiowl.host.children import Finished
from axiowl.providers import transcripts
from axiowl.providers.base import EdgeHost
from axiowl.providers.headless import HeadlessTurns

START_SECONDS = 60
# With this input format it starts no turn of its own, and runs until its input ends and its turn is over.
_AWAITING_INPUT = ("-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose")


class Program:
    def __init__(self, host: EdgeHost) -> None:
        self._host = host
        self.turns = HeadlessTurns(host, "claude")

    @property
    def path(self) -> str:
        """Raises `provider_failed`. Never npm's `.cmd` shim, through which cmd.exe would expand a session's name."""
        found = self._host.program()
        if found and found.lower().endswith((".cmd", ".bat")):
            packages = Path(found).parent
            packages = packages.parent if packages.name == ".bin" else packages / "node_modules"
            native = packages / "@anthropic-ai" / "claude-code" / "bin" / "claude.exe"
            found = str(native) if native.is_file() else None
        if not found:
            hint = "Install it, then run `axiowl setup claude_code_cli`."
            raise AxiOwlError("provider_failed", "The `claude` program was not found.", hint)
        return found

    async def is_signed_out(self, folder: str) -> bool:
        """A resume that cannot sign in still records the message, and then answers it with an error."""
        status = await self._run("auth", "status", folder=folder)
        return transcripts.record(status.stdout.encode()).get("loggedIn") is False

    @contextlib.contextmanager
    def resumed(self, session_id: str, folder: str, mode: str) -> Iterator[None]:
        """Host a closed session. It takes mail until the block or the broker ends, then finishes its turn and exits.

        Left to itself, `-p` would use the default mode and the caller's folder, not the session's.
        """
        command = [self.path, *_AWAITING_INPUT, "--resume", session_id, f"--permission-mode={mode}"]
        theirs, ours = os.pipe()
        try:
            self._start(session_id, command, folder, theirs)
            yield
        finally:
            os.close(theirs)
            os.close(ours)

    async def retitle(self, session_id: str, folder: str, name: str) -> None:
        """For a closed session. It makes no model request, but counts as a headless turn, so that mail waits."""
        command = [self.path, *_AWAITING_INPUT, "--resume", session_id, f"--name={name}"]
        self._start(session_id, command, folder, b"")
        if (done := await self.turns.wait(session_id)) and done.status:
            raise _failed("rename the session", done)

    async def start_in_background(self, name: str, folder: str) -> str | Finished:
        """The new session's short id, which is empty if it printed none; or how it refused."""
        done = await self._run("--bg", f"--name={name}", folder=folder)
        job = re.search(r"\b[0-9a-f]{8}\b", re.sub(r"\x1b\[[0-9;]*m", "", done.stdout))
        return done if done.status else job[0] if job else ""

    async def start_closed(self, name: str, folder: str, greeting: str) -> str:
        """Make a session with one turn, and return its id. `-p` does not ask whether the folder is trusted."""
        session_id = str(uuid.uuid4())
        done = await self._run("-p", "--session-id", session_id, f"--name={name}", folder=folder, stdin=greeting)
        if done.status:
            raise _failed("start a session", done)
        return session_id

    def _start(self, session_id: str, command: list[str], folder: str, stdin: bytes | int) -> None:
        try:
            self.turns.start(session_id, command, cwd=folder, stdin=stdin)
        except OSError as error:
            raise _cannot_run(folder, error) from error

    async def _run(self, *words: str, folder: str, stdin: str = "") -> Finished:
        env = self._host.environment()
        try:
            command = [self.path, *words]
            return await children.run(command, env=env, cwd=folder, stdin=stdin.encode(), timeout=START_SECONDS)
        except OSError as error:
            raise _cannot_run(folder, error) from error


def complaint(done: Finished) -> str:
    """Its last words. Only for a run that was given no message, since they could quote one."""
    lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
    return lines[-1][:300].rstrip(".") if lines else f"exit status {done.status}"


def _cannot_run(folder: str, error: OSError) -> AxiOwlError:
    message = f"`claude` could not be run in {folder}: {error.strerror or 'it took too long'}."
    return AxiOwlError("provider_failed", message, "Try running it there yourself.")


def _failed(act: str, done: Finished) -> AxiOwlError:
    message = f"Claude Code would not {act}: {complaint(done)}."
    return AxiOwlError("provider_failed", message, "Run `claude` in that folder to see what it needs.")
