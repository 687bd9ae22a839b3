"""Run AxiOwl as Windows does: a wheel, installed by pip into a venv of a Windows Python, under Wine.

.venv/bin/python scripts/wine.py          a send, an inbox read and an MCP call, then the core suite
.venv/bin/python scripts/wine.py ARGS     the same three calls, then pytest with these arguments

It needs x86-64 Linux, the `test` extra, micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
The first run puts about 2 GB into the tests' cache folder.
"""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.rig import programs, wheels

PYTHON = "3.12"
FOLDER = programs.CACHE / f"wine-python-{PYTHON}"
DRIVE = FOLDER / "prefix" / "drive_c"
VENV = "Tom & Zoë"
"""A folder's name that goes wrong wherever a path is not quoted, or is taken to be ASCII."""
SCRIPTS = DRIVE / VENV / "Scripts"
NEEDED = {"wine": "wine wine64", "x86_64-w64-mingw32-ld": "binutils-mingw-w64-x86-64"}
ENV = {
    "HOME": str(FOLDER),
    "PATH": os.environ["PATH"],
    "LANG": "C.UTF-8",
    "WINEPREFIX": str(DRIVE.parent),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
    "WINEPATH": r"C:\python;C:\python\Library\bin",
}


def wine(*command, stdin=b"", until=b"", cwd=DRIVE, show=False):
    """Its output. Its input ends once that holds `until`.

    Windows Python cannot use a Unix terminal or file as a standard stream, so all three are pipes.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = b""
    with subprocess.Popen(["wine", *command], env=ENV, cwd=cwd, **pipes) as process:
        process.stdin.write(stdin)
        process.stdin.flush()
        # Wine hands its own stderr down to a detached broker, so the end of output may never come.
        while (is_running := process.poll() is None) or select.select([process.stdout], [], [], 0)[0]:
            if until in output:
                process.stdin.close()
            if select.select([process.stdout], [], [], 0.1)[0]:
                if not (chunk := process.stdout.read1()) and not is_running:
                    break
                output += chunk
                os.write(1, chunk if show else b"")
    if process.returncode:
        sys.exit(process.returncode if show else f"{command} failed:\n{output.decode(errors='replace')}")
    return output


def make_windows():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=ENV, check=True, **quiet)
    create = ("micromamba", "create", "-y", "-c", "conda-forge", "--platform", "win-64")
    programs.run_installer(*create, "-p", DRIVE / "python", f"python={PYTHON}")
    shutil.rmtree(DRIVE / "python" / "lib", ignore_errors=True)  # made for Linux; to Windows it would hide Lib
    (DRIVE / "python" / "DLLs" / "_wmi.pyd").unlink()  # it crashes Wine 8, and `platform` manages without it
    # Wine 8 lacks the library from which Rust extensions take random bytes. This one only forwards the call.
    exports = FOLDER / "bcryptprimitives.def"
    exports.write_text("LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    if not (library := DRIVE / "windows" / "system32" / "bcryptprimitives.dll").exists():
        programs.run_installer("x86_64-w64-mingw32-ld", "--shared", "--entry=0", "-o", library, exports)
    wine(DRIVE / "python" / "python.exe", "-m", "venv", VENV)
    (FOLDER / "installed").touch()


def install():
    """uv fetches the dependencies from outside Wine, and Windows pip makes the real `axiowl.exe`."""
    wheel = wheels.build(DRIVE / "build")
    target = ("--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON)
    uv = (sys.executable, "-m", "uv", "pip", "install", "--target", DRIVE / VENV / "Lib" / "site-packages", *target)
    programs.run_installer(*uv, "-r", wheels.CHECKOUT / "pyproject.toml", *wheels.TEST_TOOLS)
    pip = ("-m", "pip", "install", "--no-index", "--no-deps", "--force-reinstall", "--no-compile")
    wine(SCRIPTS / "python.exe", *pip, wheel.name, cwd=wheel.parent)


def first_calls():
    shutil.rmtree(DRIVE / "state", ignore_errors=True)
    axiowl = (SCRIPTS / "axiowl.exe", "--home", r"C:\state")
    call = {"name": "axiowl_send_message", "arguments": {"to": "mailbox", "body": "over MCP 🦉"}}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "wine", "version": "0"}}
    frames = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": call},
    ]
    requests = "".join(json.dumps({"jsonrpc": "2.0", **frame}) + "\n" for frame in frames).encode()
    wine(*axiowl, "send", "--to", "mailbox", "--body", "%PATH% & é", show=True)
    wine(*axiowl, "mcp", "--as", "wine", stdin=requests, until=b'"id":2')
    bodies = [json.loads(line)["body"] for line in wine(*axiowl, "inbox", "--wait", "60", "--json").splitlines()]
    wine(*axiowl, "broker", "stop")
    print("The inbox held", bodies, flush=True)
    if bodies != ["%PATH% & é", "over MCP 🦉"]:
        sys.exit("That is not what was sent.")


def main(*words):
    if missing := [packages for program, packages in NEEDED.items() if not shutil.which(program)]:
        sys.exit(f"First: apt-get install {' '.join(missing)}")
    programs.CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(programs.CACHE / "wine.lock"):
        try:
            if not (FOLDER / "installed").exists():
                make_windows()
            subprocess.run(["wineserver", "--persistent"], env=ENV)
            install()
            first_calls()
            suite = wheels.copy_suite(DRIVE / "suite")
            wine(SCRIPTS / "python.exe", "-m", "pytest", *(words or ["-q", *wheels.CORE_SUITE]), cwd=suite, show=True)
        except programs.Unavailable as reason:
            sys.exit(str(reason))
        finally:
            subprocess.run(["wineserver", "--kill"], env=ENV)  # of this prefix alone


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        sys.exit(__doc__)
    main(*sys.argv[1:])
