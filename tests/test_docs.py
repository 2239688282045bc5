"""The examples of the README and the docs run. Each page continues the README's example."""

import re
import subprocess
import sys
import textwrap
import types

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / 'README.rst', *sorted((ROOT / 'docs').glob('*.rst'))]


def blocks(page, language):
    pattern = rf'\.\. code-block:: {language}\n\n((?:(?:    .*)?\n)+)'
    return [textwrap.dedent(block) for block in re.findall(pattern, page.read_text() + '\n')]


@pytest.mark.parametrize(
    'page', [x for x in PAGES if 'code-block:: python' in x.read_text()], ids=lambda x: x.name
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    def run(page):
        """Return the runs that the examples of `page` have added."""
        before = set(tmp_path.glob('runs/*/checkpoints/ckpt_latest.pth'))
        examples = blocks(page, 'python')
        assert len(examples) == page.read_text().count('code-block:: python')
        for block in examples:
            exec(compile(block, str(page), 'exec'), vars(script))
        return set(tmp_path.glob('runs/*/checkpoints/ckpt_latest.pth')) - before

    monkeypatch.chdir(tmp_path)
    script = types.ModuleType('my_experiment')
    monkeypatch.setitem(sys.modules, script.__name__, script)
    assert run(PAGES[0])
    assert page == PAGES[0] or run(page)


def test_the_shell_examples_parse():
    scripts = [block for page in PAGES for block in blocks(page, 'bash')]
    assert scripts
    for script in scripts:
        subprocess.run(['bash', '-n'], input=script, text=True, check=True)
