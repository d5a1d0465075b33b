"""The code in the manual runs, and its own assertions hold."""

import re

import pytest
from support import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
WITH_CODE = {name for name, text in PAGES.items() if BLOCK.search(text)}


def run_page(name):
    names = {}
    for block in BLOCK.findall(PAGES[name]):
        exec(compile(block, name, "exec"), names)
    return names


@pytest.mark.optimised
def test_the_readme_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("README.md")
    assert names["diagnose"](names["mcmc"]).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(WITH_CODE - {"README.md"}))
def test_page(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page(name)


def test_troubleshooting_quotes_real_messages():
    source = " ".join(path.read_text("utf-8") for path in ROOT.glob("numpyro_coarea/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    tables = PAGES["troubleshooting.md"].split("## Findings")[0]
    quotes = re.findall(r"^\| (?!The )(.+?) \|", tables, re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in source] == []


def test_the_gallery_has_every_example():
    scripts = [path.stem for path in ROOT.glob("examples/*.py")]
    assert [name for name in scripts if f"`{name}" not in PAGES["gallery.md"]] == []


def test_the_navigation_has_every_page():
    listed = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    pages = [path.relative_to(ROOT / "docs").as_posix() for path in ROOT.glob("docs/**/*.md")]
    assert sorted(listed) == sorted(pages)
