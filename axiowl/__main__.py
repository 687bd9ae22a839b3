"""The `axiowl` command. Per-call commands take the light door; all else loads the command line's definition."""

import os
import sys

from axiowl.client import door
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot


def main() -> None:
    argv = sys.argv[1:]
    if argv and argv[0].startswith("--home="):
        argv[:1] = argv[0].split("=", 1)
    try:
        if argv[:1] == ["--home"] and len(argv) > 2:
            os.environ["AXIOWL_HOME"], argv = _state_root(argv[1]), argv[2:]
        status = _light(argv)
        if status is None:
            from axiowl.cli.app import run_here

            status = run_here(argv)
    except AxiOwlError as error:
        from axiowl.cli.shell import Shell

        status = Shell(argv).fail(error)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os._exit(141)  # as a program that the signal ended; exiting normally would try the pipe again
    sys.exit(status)


def _state_root(typed: str) -> str:
    """A slip such as `--home .` must not turn a project into a state root, which only its owner can then read."""
    root = StateRoot(typed)
    if os.path.exists(root.path) and not any(
        map(os.path.exists, (root.join("run"), root.database, root.config, root.agents))
    ):
        try:
            is_free = not os.listdir(root.path)
        except OSError:
            is_free = os.path.isdir(root.path)  # what keeps it from being read is reported when it is used
        if not is_free:
            raise AxiOwlError("bad_request", f"{root.path} is not a state root.", "Give --home a new or empty folder.")
    return root.path


def _light(argv: list[str]) -> int | None:
    match argv:
        case ["mcp"] | ["mcp", "--as", _]:
            from axiowl.client.pipe import Pipe

            return Pipe(argv[2] if argv[1:] else None).run()
        case ["relay-session"] | ["relay-session", "--peer", _]:
            from axiowl.client import relay_pipe

            return relay_pipe.run(argv[2] if argv[1:] else None)
        case ["hook", provider, event]:
            door.hook(provider, event)
            return 0
        case [command, *rest] if command in door.QUICK_COMMANDS and not {"--help", "-h"} & set(rest):
            return door.forward(argv)
    return None


if __name__ == "__main__":
    main()
