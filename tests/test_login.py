"""Starting at login. Every service manager here is a stand-in; systemd's own parser reads the unit."""

import os
import plistlib
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from axiowl.errors import AxiOwlError
from axiowl.host import login
from axiowl.host.paths import StateRoot
from axiowl.providers.steps import Wiring
from tests.rig import programs
from tests.rig.scripted import Scripted

ODD = "a b é & <c> $HOME ${HOME} 'd'" + (' "e" \\ %h ;' if os.name == "posix" else "")
MANAGER = {"win32": "schtasks", "darwin": "launchctl"}.get(sys.platform, "systemctl")
RECORDER = """
record()
if os.path.exists(os.path.join(os.environ["HOME"], "refuse")):
    sys.exit("Failed to connect to bus")
"""


def calls(manager):
    return [run["arguments"] for run in manager.runs()]


def test_install_and_uninstall(home):
    manager = Scripted(home, MANAGER, RECORDER)
    plan = home.json("broker", "install", "--dry-run")
    path = Path(plan["path"])
    assert path.is_relative_to(home.path) and plan["text"] in home.run("broker", "install", "--dry-run").stdout
    assert not home.json("broker", "uninstall")["uninstalled"]
    assert not path.exists() and not home.root.exists() and not calls(manager)

    assert home.json("broker", "install") == plan | {"installed": True}
    assert calls(manager) == [command[1:] for command in plan["commands"]]
    home.run("broker", "install")
    assert home.json("--home", home.path / "other", "broker", "install", "--dry-run")["name"] != plan["name"]
    (undo,) = home.json("broker", "uninstall", "--dry-run")["commands"]
    assert path.exists()
    assert home.json("broker", "uninstall")["uninstalled"] and calls(manager)[-1] == undo[1:] and not path.exists()

    (home.path / "refuse").touch()
    error = home.json("broker", "install", status=3)["error"]
    assert "Failed to connect to bus" in error["message"] and not path.exists()
    assert home.json("--home", home.path / "a\nb", "broker", "install", status=2)["error"]["code"] == "bad_request"


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
@pytest.mark.needs("systemd-analyze")
def test_systemd_reads_the_unit_as_meant_and_its_broker_gives_way(home):
    home.env["AXIOWL_HOME"] = root = str(home.path / ODD)
    plan = home.json("broker", "install", "--dry-run")
    (unit := home.project / plan["name"]).write_text(plan["text"], "utf-8")
    verify = [programs.locate("systemd-analyze"), "--user", "--man=no", "--generators=no", "verify", unit]
    done = subprocess.run(verify, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    dump = subprocess.run(verify, env=home.env | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True).stdout
    command = [re.sub(r"\\([$`])", r"\1", word) for word in shlex.split(re.search("Command Line: (.*)", dump)[1])]
    assert command[3:] == Wiring(StateRoot(root)).command("broker", "run", "--unless-running")

    # An exit status of 0 is what keeps a service manager from starting it again.
    with subprocess.Popen(command, stderr=subprocess.PIPE) as service:
        service.stderr.readline()
        assert home.json("status")["broker_pid"] == service.pid
        home.run("broker", "stop")
    assert service.returncode == 0
    on_demand = home.json("broker", "start")
    subprocess.run(command, check=True, timeout=60)
    assert home.json("broker", "start") == on_demand


@pytest.mark.anyio
async def test_the_launchd_agent(home):
    manager, root = Scripted(home, "launchctl", RECORDER), StateRoot(home.path / ODD.replace("<c>", ""))
    item = login.LaunchdAgent(root, Wiring(root).command(), 501)
    await item.install()
    await item.install()
    agent = plistlib.loads((home.path / "Library" / "LaunchAgents" / f"{item.name}.plist").read_bytes())
    assert agent["ProgramArguments"] == Wiring(root).command("broker", "run", "--unless-running")
    assert (agent["Label"], agent["RunAtLoad"], agent["KeepAlive"]) == (item.name, True, {"Crashed": True})
    load, unload = ["bootstrap", "gui/501", str(item.path)], ["bootout", f"gui/501/{item.name}"]
    assert calls(manager) == [load, unload, load]


def test_the_windows_task(home):
    root = StateRoot(home.path / "Tom & Zoë's")
    task = ElementTree.fromstring(login.WindowsTask(root, Wiring(root).command()).text().encode("utf-16"))
    program, arguments = task.findtext(".//{*}Command"), task.findtext(".//{*}Arguments")
    assert task.findtext(".//{*}LogonTrigger/{*}UserId") and program.endswith('pythonw.exe"') == (os.name == "nt")
    line = f"{program} {arguments}"
    if os.name == "nt":  # as Task Scheduler starts it, with no console
        subprocess.run(line, check=True, timeout=120, creationflags=subprocess.DETACHED_PROCESS)
    else:
        subprocess.run(shlex.split(line), check=True, timeout=120)
    assert Path(root.endpoint).exists()
    with pytest.raises(AxiOwlError, match="bad_request"):
        login.WindowsTask(root, ["python.exe", "--home", "C:\\%TEMP%"]).text()
