"""docs/recipes.md, run as printed."""

import os
import subprocess

import pytest

from tests.rig.examples import examples, finish
from tests.rig.home import until

PAGE = "docs/recipes.md"
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the recipes are for bash")


def commit(home, subject):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], [*identity, "commit", "-q", "--allow-empty", "-m", subject]):
        subprocess.run(["git", *words], cwd=home.project, env=home.env, check=True)


def test_every_example_on_the_page_is_run_here():
    headings = [example.heading for example in examples(PAGE)]
    assert headings == ["A review panel", "A worker loop", "A worker loop", "A CI job that asks a session"]


@pytest.mark.needs("git", "jq")
def test_a_review_panel_names_the_silent_and_asks_only_once(home, owl):
    (panel,) = examples(PAGE, "A review panel")
    commit(home, "Add the owl")
    for name in ("security", "style", "tests"):
        owl.create("mailbox", name)
    panel.run(home, PATIENCE="0.1")
    assert (home.project / "review.md").read_text().count("No answer yet") == 3
    for name in ("security", "style"):
        (question,) = owl.inbox(name)
        assert "Add the owl" in question.body
        owl.reply(question, f"{name} is fine")
    panel.run(home, PATIENCE="0.1")
    assert (home.project / "review.md").read_text().split("\n\n")[:-1] == [
        *("## security", "security is fine", "## style", "style is fine"),
        *("## tests", "No answer yet: accepted_by_provider."),
    ]
    assert len(owl.inbox("tests")) == 1 and not owl.inbox("style")
    assert (home.project / "review.mmd").read_text().count("-->>") == 2


def test_a_worker_loop_answers_across_a_broker_restart(home, owl):
    worker, ask = examples(PAGE, "A worker loop")
    with worker.running(home):
        until(lambda: any(agent.display_name == "word-counter" for agent in owl.agents(refresh=False)))
        assert "4 words" in ask.run(home)
        home.kill_broker()
        assert "4 words" in ask.run(home)


@pytest.mark.needs("git", "jq")
def test_a_ci_job_passes_only_on_approval(home, owl):
    (job,) = examples(PAGE, "A CI job that asks a session")
    commit(home, "First")
    assert "release-manager" in job.run(home, status=3)
    owl.create("mailbox", "release-manager")
    assert "No verdict" in job.run(home, status=5, PATIENCE="0.1")
    for verdict, status in (("I cannot\nAPPROVE\n::error::x", 1), ("APPROVE\nShip it.", 0)):
        running = job.start(home)
        (question,) = owl.inbox("release-manager", wait=60)
        owl.reply(question, verdict)
        assert len(finish(running, status).splitlines()) == 1
        commit(home, "Next")
    assert not owl.inbox()
