"""Run a module of the tests with the package as it was at a released commit."""

import io
import os
import subprocess
import zipfile

from tests.helpers import ROOT, python

FORMAT_1, FORMAT_2, WITH_RECORD = '0f578c1', '2e3c38b', '50ecf6a'


class Unavailable(Exception):
    """There is no git, or no history that holds the commit, as in an sdist or a shallow clone."""


def extract(commit, folder):
    """Write the package of `commit` to `folder/padertrainer`."""
    git = ['git', '-C', ROOT]
    try:
        found = subprocess.run([*git, 'cat-file', '-e', commit], capture_output=True, text=True)
    except FileNotFoundError:
        raise Unavailable('git is not installed') from None
    if found.returncode:
        raise Unavailable(f'git does not find the commit {commit}: {found.stderr.strip()}')
    archive = subprocess.check_output([*git, 'archive', '--format=zip', commit, 'padertrainer'])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)


def call(folder, function, *arguments):
    """Call `function` with strings in a new process, which imports the package from `folder`."""
    code = f"""
import sys, torch, padertrainer
assert padertrainer.__file__.startswith(sys.argv.pop(1)), padertrainer.__file__
from {function.__module__} import {function.__name__} as function
torch.set_num_threads(1)
sys.orig_argv = ['python', 'train.py']  # or checkpoints would record local paths
function(*sys.argv[1:])
"""
    env = {**os.environ, 'PYTHONPATH': f'{folder}{os.pathsep}{ROOT}', 'CUDA_VISIBLE_DEVICES': ''}
    env.pop('SIMULATED_GPUS', None)
    python('-c', code, folder, *arguments, cwd=folder, env=env)
