import os
import shutil
import subprocess
import zipfile

import pytest

from tests.helpers import ROOT, python

TRAIN = """
import sys, torch, padertrainer as pt
assert pt.__file__.startswith(sys.argv[1]), pt.__file__

class Model(pt.Model, torch.nn.Linear):
    def review(self, example, output):
        return {'loss': output.square().mean()}

pt.Trainer(Model(2, 1), 'run', pt.optimizer.Adam()).train([torch.ones(2)])
"""


@pytest.mark.parametrize('source', ['wheel', 'git'])
def test_an_installed_package_trains_outside_the_checkout(tmp_path, source):
    project, site = tmp_path / 'project', tmp_path / 'site'
    shutil.copytree(
        ROOT / 'padertrainer',
        project / 'padertrainer',
        ignore=shutil.ignore_patterns('__pycache__'),
    )
    for name in ('pyproject.toml', 'setup.py', 'README.rst'):
        shutil.copy(ROOT / name, project)
    if source == 'wheel':
        python('-m', 'build', '--wheel', '--no-isolation', project, fresh=True)
        (package,) = project.glob('dist/*.whl')
        assert 'padertrainer/py.typed' in zipfile.ZipFile(package).namelist()
    else:
        git = ['git', '-C', project, '-c', 'user.name=test', '-c', 'user.email=test@example.com']
        for command in (['init', '-q'], ['add', '.'], ['commit', '-qm', 'All', '--no-gpg-sign']):
            subprocess.run([*git, *command], check=True)
        package = f'git+{project.as_uri()}'
    options = ['--no-deps', '--no-build-isolation', '--no-index', '--use-pep517', '--target', site]
    python('-m', 'pip', 'install', *options, package, fresh=True)
    environment = {**os.environ, 'PYTHONPATH': str(site)}
    python('-c', TRAIN, site, cwd=tmp_path, env=environment, fresh=True)
    assert (tmp_path / 'run/checkpoints/ckpt_1.pth').exists()
