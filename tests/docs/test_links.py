"""The manual's links have targets, and each of its pictures is made by a script and is shown."""

import re

import pytest

from tests.support.paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
PICTURES = sorted(path for path in REPOSITORY_ROOT.glob("docs/**/*") if path.suffix in (".png", ".jpg", ".svg", ".gif"))


def test_relative_links_have_targets():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text())):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.parametrize("picture", PICTURES, ids=lambda path: path.name)
def test_picture_is_written_by_a_script_and_shown(picture):
    scripts = "".join(path.read_text() for path in REPOSITORY_ROOT.glob("docs/figures/*.py"))
    assert picture.name in scripts or f'"{picture.stem}"' in scripts, f"no script in docs/figures names {picture.name}"
    shown_paths = {
        (page.parent / target).resolve()
        for page in PAGES
        for target in re.findall(r"!\[[^]]*\]\(([^)]+)\)", page.read_text())
    }
    assert picture.resolve() in shown_paths, f"no page shows {picture.name}"
