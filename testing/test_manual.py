"""The code in the README and the manual runs, and prints what the pages say."""

import doctest
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = sorted(page for page in (ROOT / "docs").glob("*.md") if "```pycon" in page.read_text())


@pytest.mark.filterwarnings("ignore:This is the CPU simulator's time")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_sessions_of_a_page(page, tmp_path, monkeypatch):
    if "plot_layout(" in page.read_text():
        pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"(?m)^```.*", "", page.read_text())
    session = doctest.DocTestParser().get_doctest(text, {}, page.stem, str(page), 0)
    # torch.compile looks up a function's globals by importing its module.
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))
    session.globs = vars(module)
    report = []
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, out=report.append, clear_globs=False)
    assert result.attempted and not result.failed, "".join(report)


def test_the_readme_shows_a_working_kernel(tmp_path):
    program = tmp_path / "readme.py"
    program.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    names = runpy.run_path(str(program))
    expected = torch.relu(names["a"].float() @ names["b"].float())
    torch.testing.assert_close(names["c"].float(), expected, rtol=1e-2, atol=1e-2)
