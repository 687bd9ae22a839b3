"""The manual says what the product does."""

import re

import pytest

from axiowl.settings import KEYS, Settings, parse_setting
from tests.rig.examples import REPOSITORY, examples

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def table(page, first_heading):
    """The first table whose header starts so, as dicts."""
    text = (REPOSITORY / page).read_text("utf-8")
    lines = text[text.index(f"\n| {first_heading} |") :].strip().split("\n\n")[0].split("\n")
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip((name.lower().replace(" ", "_") for name in header), row, strict=True)) for row in rows]


@pytest.mark.needs("bash")
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", ["Run the linter"]),
        ("docs/cli.md", ["Check the diff", '"line":2', "exit 5: no answer yet"]),
        ("docs/python.md", ["replied Done: Check the diff", "target_not_found ['mailbox']"]),
        ("docs/files.md", ["7200"]),
    ],
)
def test_the_examples_run(home, page, printed):
    output = "".join(example.run(home) for example in examples(page))
    assert [text for text in printed if text not in output] == []


@pytest.mark.parametrize("page", ["README.md", "docs/providers.md"])
def test_the_matrix_is_the_edge_tables(home, page):
    written = table(page, "Provider")
    assert written == [{column: row[column] for column in written[0]} for row in home.lines("list", "providers")]


def test_every_setting_is_listed_with_its_default():
    written = {row["key"]: row["default"] for row in table("docs/files.md", "Key")}
    assert written.keys() == KEYS.keys()
    del written["node.id"]
    for key, default in written.items():
        assert parse_setting(key, default) == getattr(Settings(), KEYS[key].name), key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
