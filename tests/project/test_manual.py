import re
import subprocess
import sys

import pytest
from support import ROOT, python

import warmstart as ws

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: blocks for page in PAGES if (blocks := re.findall(r"(?s)```python\n(.*?)```", page.read_text()))}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(EXAMPLES[page]))
    python(
        "import runpy; runpy.run_path('page.py', run_name='__main__')",
        cwd=tmp_path,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=0,
        RANK=0,
        WORLD_SIZE=1,
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[^)]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_page_has_every_public_name_and_no_other_is_exported():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ws.__all__ if not re.search(rf"`{name}\b", page)] == []
    assert all(getattr(ws, name) for name in ws.__all__) and {*dir(ws)} == {*ws.__all__, "__version__"}


@pytest.mark.parametrize("example", ["demo.py", "custom_device.py"])
def test_the_examples_run(example):
    subprocess.run([sys.executable, ROOT / "examples" / example], check=True)
