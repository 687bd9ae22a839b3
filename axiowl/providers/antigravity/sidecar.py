"""The sidecar that the Antigravity app runs: `python -m axiowl.providers.antigravity.sidecar STATE_ROOT [FOLDER]`.

Only a sidecar is given what `agentapi` needs, so this runs it for the broker, over the bridge protocol. The app's token
stays in this process's environment. It never starts the broker, and imports no more than the light processes do.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

from axiowl.client.dial import Lines, NotRunning, dial
from axiowl.errors import AxiOwlError
from axiowl.host.parent import end_with_parent
from axiowl.host.paths import StateRoot

AGENTAPI_SECONDS = 30.0
_RETRY_SECONDS = 0.5


def agentapi(*arguments: str) -> dict[str, object]:
    """`started` is false only if the program never ran. Its output repeats the text, so only ids are passed on."""
    program, flags = ["agentapi"], 0
    if sys.platform == "win32":
        # There `agentapi` is a batch file, and cmd.exe would expand or run parts of the text.
        program, flags = [os.environ.get("ANTIGRAVITY_AGENTAPI_EXE", ""), "agentapi"], subprocess.CREATE_NO_WINDOW
    try:
        ended = subprocess.run(
            [*program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=AGENTAPI_SECONDS,
            creationflags=flags,
        )
    except (OSError, ValueError):
        return {"started": False}
    except subprocess.TimeoutExpired:
        return {"started": True}
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        (reply,) = json.loads(ended.stdout)["response"].values()
        return {"started": True, "conversation": reply.get("recipientId") or reply["conversationId"]}
    return {"started": True}


def answer(method: str, params: dict[str, str]) -> dict[str, object]:
    if method == "send":
        return {"result": agentapi("send-message", params["conversation"], params["text"])}
    if method == "create":
        return {"result": agentapi("new-conversation", f"--title={params['title']}", params["text"])}
    return {"error": "no such method"}


def serve(root: StateRoot, info: dict[str, object]) -> None:
    """Until the broker goes."""
    with contextlib.closing(dial(root, {"role": "bridge", "provider": "antigravity", "info": info})) as connection:
        lines, writing = Lines(connection), threading.Lock()

        def reply(number: int, method: str, params: dict[str, str]) -> None:
            line = json.dumps({"id": number, **answer(method, params)}).encode() + b"\n"
            with writing, contextlib.suppress(OSError):
                connection.sendall(line)

        while True:
            if "method" in (frame := json.loads(lines.read())):
                threading.Thread(
                    target=reply, args=(frame["id"], frame["method"], frame["params"]), daemon=True
                ).start()


def main(root: str, folder: str = "") -> None:
    end_with_parent()  # one left behind would make the app look open
    with contextlib.suppress(KeyboardInterrupt):  # the app stops it with SIGINT
        while True:
            with contextlib.suppress(NotRunning, AxiOwlError, OSError, ValueError):
                serve(StateRoot(root), {"folder": folder})
            time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
