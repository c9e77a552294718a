"""The docs' links lead somewhere, and their listings are the scripts that the tests run."""

import re

import pytest

from tests.helpers.reference import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    """Returns a page's text without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Returns the link anchors of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code_of(example):
    """Returns a script without its docstring."""
    return (ROOT / "examples" / example).read_text().split("\n\n", 1)[1]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


def test_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.name)
def test_guide_opens_with_its_example(guide):
    example, listing = re.search(r"examples/(\w+\.py)\):\n\n```python\n(.*?)```", guide.read_text(), re.DOTALL).groups()
    assert listing == code_of(example)
    assert guide.read_text().index(listing) < guide.read_text().index("\n## ")


def test_tutorials_steps_add_up_to_its_script():
    steps = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert "\n".join(steps) == code_of("tutorial.py")
