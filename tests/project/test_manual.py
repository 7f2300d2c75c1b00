import re
import subprocess
import sys

import pytest
from support import ROOT, python
from support.checking import check, torchrun

import warmstart as ws

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASE = "3a175f0"


def examples_in(text):
    return re.findall(r"(?s)```python\n(.*?)```", text)


def run_in_order(examples, folder):
    (folder / "page.py").write_text("\n".join(examples))
    python(  # The page's own objects are collected. Freezing the rest spares the exit a second of taking torch apart.
        "import gc, runpy; runpy.run_path('page.py', run_name='__main__'); gc.collect(); gc.freeze()",
        cwd=folder,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=0,
        RANK=0,
        WORLD_SIZE=1,
    )


def git(*args):
    return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page.read_text())], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    run_in_order(examples_in(page.read_text()), tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/training.md", "docs/scaling.md"])
def test_a_pages_training_script_resumes_exactly(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = examples_in((ROOT / page).read_text())[0]
    launcher = torchrun() if script.startswith("# torchrun") else [sys.executable]
    check(script, status=0, launcher=launcher)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_examples_in_the_released_manual_run_unchanged(tmp_path_factory):
    try:
        git("cat-file", "-e", RELEASE)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs a clone whose history has {RELEASE}")
    names = [
        name for name in git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split() if ".md" in name
    ]
    pages = {name: examples for name in names if (examples := examples_in(git("show", f"{RELEASE}:{name}")))}
    assert "README.md" in pages and "docs/runs.md" in pages
    for name, examples in pages.items():
        run_in_order(examples, tmp_path_factory.mktemp(name.replace("/", "-")))


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors_in(path)), f"{page.name}: {target}#{anchor}"


def test_the_api_page_has_every_public_name_and_no_other_is_exported():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ws.__all__ if not re.search(rf"`{name}\b", page)] == []
    assert all(getattr(ws, name) for name in ws.__all__) and {*dir(ws)} == {*ws.__all__, "__version__"}


@pytest.mark.parametrize("example", ["demo.py", "custom_device.py"])
def test_the_examples_run(example):
    subprocess.run([sys.executable, ROOT / "examples" / example], check=True)
