"""Each Python block of the README and the manual is a whole script, and runs by itself.

A block with the option `:class: two-ranks` also runs on two ranks.
"""

import os
import re
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.helpers import MODES, ROOT, forked
from tests.ranks.launch import all_succeed

PAGES = [ROOT / 'README.rst', *sorted((ROOT / 'docs').rglob('*.rst'))]


def blocks_with_options(page, language):
    pattern = rf'^( *)\.\. code-block:: {language}\n((?:\1 +:.*\n)*)\n((?:(?:\1 +.*)?\n)+)'
    found = re.findall(pattern, page.read_text() + '\n', re.MULTILINE)
    assert len(found) == page.read_text().count(f'code-block:: {language}\n'), page
    return [(textwrap.dedent(block), options) for _, options, block in found]


def blocks(page, language):
    return [block for block, _ in blocks_with_options(page, language)]


SCRIPTS = [
    pytest.param(source, ranks, id=f'{page.relative_to(ROOT)}-{number}-{ranks}')
    for page in PAGES
    for number, (source, options) in enumerate(blocks_with_options(page, 'python'), 1)
    for ranks in ([1, 2] if 'two-ranks' in options else [1])
]


def fetch_or_skip(model):
    hub = pytest.importorskip('huggingface_hub')
    try:
        hub.hf_hub_download(model, 'model.safetensors')
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        # The hub is out of reach or refuses. Other OSErrors, such as a full disk, are failures.
        pytest.skip(f'{model} cannot be fetched: {error}')


@pytest.mark.parametrize(('source', 'ranks'), SCRIPTS)
def test_a_script_runs_by_itself(tmp_path, source, ranks):
    def run(rank=0):
        os.chdir(tmp_path)
        sys.argv = ['train.py']
        runpy.run_path('train.py', run_name='__main__')

    if ranks > 1 and "'fsdp'" in source and 'fsdp' not in MODES:
        pytest.skip('this torch is too old for FSDP')
    if 'optim.Muon' in source and not hasattr(torch.optim, 'Muon'):
        pytest.skip('this torch has no Muon')
    for model in re.findall(r"^NAME = '(.+/.+)'$", source, re.MULTILINE):
        fetch_or_skip(model)
    if 'sklearn' in source:
        import sklearn.datasets  # noqa: F401 (or each script imports it again)
    (tmp_path / 'train.py').write_text(source)
    if ranks == 1:
        assert forked(run) == 0
    else:
        all_succeed(ranks, run)


def test_the_shell_examples_parse():
    scripts = [block for page in PAGES for block in blocks(page, 'bash')]
    assert scripts
    for script in scripts:
        subprocess.run(['bash', '-n'], input=script, text=True, check=True)
