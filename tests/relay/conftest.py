import contextlib

import pytest

from tests.rig.sshd import Sshd


@pytest.fixture
def sshd(other_home):
    with contextlib.closing(Sshd(other_home)) as server:
        yield server
