"""The examples in the docs run, and their links resolve."""

import re

import pytest

from tests.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_doc_examples_run(page, tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # its example reads the user's files
        rows = (f"{n // 3},{'abcd'[n % 4]},{1_700_000_000 + n * 20_000}" for n in range(300))
        (tmp_path / "clicks.csv").write_text("\n".join(["session,item,time", *rows]))
        (tmp_path / "items.csv").write_text("item,colour\na,red\nb,blue\n")
    namespace = {"__name__": "example"}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), namespace)


@every_page
def test_doc_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
