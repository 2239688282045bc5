"""What produced a run: the command, the code and the versions. Never the environment."""

import functools
import platform
import subprocess
import sys
from pathlib import Path

import torch

from padertrainer import _secrets
from padertrainer._types import Checkpoint


def _git(folder: Path, *arguments: str) -> str:
    command = ['git', '--no-optional-locks', '-C', str(folder), *arguments]
    options = {'stdin': subprocess.DEVNULL, 'stderr': subprocess.DEVNULL}
    return subprocess.check_output(command, timeout=20, **options).decode(errors='replace').strip()  # type: ignore[call-overload]


@functools.cache  # the process goes on with the code that it has loaded
def _code() -> tuple[str | None, bool | None]:
    """Return the commit of the script's repository, and whether its tracked files differ."""
    script = getattr(sys.modules.get('__main__'), '__file__', None)
    try:
        path = Path(script or 'notebook').resolve()
        commit = _git(path.parent, 'rev-parse', 'HEAD')
        is_new = bool(script) and not _git(path.parent, 'ls-files', '--', path.name)
        return commit, is_new or bool(_git(path.parent, 'status', '--porcelain', '-uno'))
    except (OSError, subprocess.SubprocessError):
        return None, None


def command() -> list[str]:
    return _secrets.masked_command(sys.orig_argv)


def describe(
    settings: Checkpoint, origin: str | None, argument: tuple[str, str] | None
) -> Checkpoint:
    commit, is_changed = _code()
    versions = {
        'python': platform.python_version(),
        'torch': str(torch.__version__),
        'padertrainer': sys.modules['padertrainer'].__version__,
    }
    return {
        'command': command(),
        'git': {'commit': commit, 'changed': is_changed},
        'versions': versions,
        'settings': settings,
        **({'origin': origin, 'origin_argument': argument} if origin else {}),
    }
