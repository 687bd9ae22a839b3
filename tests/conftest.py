"""Every test runs as a throwaway user, and with loopback as its only network where the OS allows that."""

import os
from unittest import mock

import pytest

import axiowl
from tests.rig import programs
from tests.rig.home import Home, cut_network
from tests.rig.model import Model
from tests.rig.puppet import Puppets

_unavailable = {}


def _needs(item):
    return [name for mark in item.iter_markers("needs") for name in mark.args]


def pytest_collection_finish(session):
    if session.config.option.collectonly:
        return
    for name in sorted({name for item in session.items for name in _needs(item)}):
        try:
            programs.locate(name)
        except programs.Unavailable as reason:
            _unavailable[name] = str(reason)
    cut_network()


def pytest_runtest_setup(item):
    for name in _needs(item):
        if name in _unavailable:
            pytest.skip(f"needs {name}: {_unavailable[name]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and os.name == "posix":
        report.outcome, report.longrepr = "failed", f"a skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home():
    """The throwaway user. This process takes its environment too, so clients made in a test start its broker."""
    with Home() as made, mock.patch.dict(os.environ, made.env, clear=True):
        yield made


@pytest.fixture
def other_home():
    with Home() as made:
        yield made


@pytest.fixture
def model():
    made = Model()
    yield made
    made.close()


@pytest.fixture
def puppets(home):
    made = Puppets(home)
    os.environ.update(home.env)
    return made


@pytest.fixture
def owl(home):
    with axiowl.Client() as client:
        yield client
