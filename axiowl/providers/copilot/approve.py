"""Copilot's `permissionRequest` hook: allows AxiOwl's messaging tools, and has no opinion on anything else.

It needs no broker, or a stopped one would turn each reply into a prompt. It checks the tool's name although the hook
has a matcher: other programs read Copilot's hooks too, and one that ignored the matcher would be allowed everything.
"""

import json
import sys

from axiowl.providers.steps import APPROVED_TOOLS

TOOLS = tuple(f"axiowl/{tool}" for tool in APPROVED_TOOLS)


def main() -> None:
    try:
        request = json.loads(sys.stdin.buffer.read())
    except ValueError:
        return
    if isinstance(request, dict) and request.get("toolName") in TOOLS:
        print('{"behavior":"allow"}')


if __name__ == "__main__":
    main()
