import re

import pytest
from commands import ROOT

pytestmark = pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)


@pytest.mark.parametrize(
    ("language", "names", "comment"), [("cpp", "*.[ch]pp", "//"), ("python", "*.py", "# ")]
)
def test_snippets_are_cut_from_code_that_runs(page, language, names, comment):
    def squeezed(code):
        return "".join(re.sub(f"{comment}.*", "", code).split())

    files = [file for folder in ("examples", "tests") for file in (ROOT / folder).rglob(names)]
    code = squeezed("\n".join(file.read_text() for file in files))
    for snippet in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S):
        assert squeezed(snippet) in code, snippet


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The path and the anchor of each link that stays in the repository."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose)


def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def is_installed(path):
    """Whether the installed manual has this file or folder."""
    rules = re.findall(
        r"^install\((?:FILES|DIRECTORY) (.*) (?:TYPE DOC|DESTINATION \$\{CMAKE_INSTALL_DOCDIR)",
        (ROOT / "cmake/install.cmake").read_text(),
        re.M,
    )
    return any(path.is_relative_to(ROOT / name) for rule in rules for name in rule.split())


def test_links_work_in_the_installed_manual(page):
    missing = [path for path, _ in links(page) if path and not is_installed((page.parent / path).resolve())]
    assert not missing, "these are not installed, so give their paths in code font"
