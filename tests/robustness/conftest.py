import os
import subprocess
import sys

import psutil
import pytest


@pytest.fixture
def broker(owl):
    """A function that gives the running broker's process."""
    return lambda: psutil.Process(owl.call("status")["broker_pid"])


@pytest.fixture
def linux_root():
    if sys.platform != "linux" or os.getuid():
        pytest.skip("needs root on Linux, to mount a disk or be another user")


@pytest.fixture
def small_disk(home, linux_root):
    """The state root is on 4 MB of its own. Gives a function that remounts it with other options."""
    home.root.mkdir(mode=0o700)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", home.root]).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", home.root], check=True)
    subprocess.run(["umount", "--lazy", home.root], check=True)


@pytest.fixture
def start_unprivileged(home):
    """A function that runs `axiowl status` bound by file modes, which root's capabilities would bypass."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    prefix = [] if os.getuid() else ["setpriv", "--inh-caps=-all", "--bounding-set=-all"]
    return lambda: subprocess.run([*prefix, "axiowl", "status", "--json"], env=home.env, capture_output=True, text=True)
