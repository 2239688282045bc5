"""Telling a weight file's format from its content, since a name may have any suffix or none."""

import codecs
import contextlib
import zipfile
from pathlib import Path
from typing import Literal

from padertrainer.checkpoint import files

Format = Literal['torch', 'safetensors', 'index']


def format_of(path: Path) -> Format:
    """Return the format, or raise an error that says what else the file is."""
    head = files.first_bytes(path)
    if head[4:9] == b'\0\0\0\0{':  # The length of a header in eight bytes, and then that header.
        return 'safetensors'
    if head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b'{', b'['):
        return 'index'
    if head.startswith(b'PK'):
        _check_archive(path, head)
    elif len(head.strip(b'\0')) > 8 and not (files.is_legacy(head) or files.is_lfs_pointer(head)):
        raise ValueError(
            f'{path} is written neither by torch.save nor by safetensors: it begins with '
            f'{head[:16]!r}. Convert it with the program that wrote it, or download it again.'
        )
    return 'torch'  # `files.load` explains a file that is cut off, empty or only a pointer.


def _check_archive(path: Path, head: bytes) -> None:
    names = []
    # An archive that cannot be listed is left to `files.load`, which tells damage from a bad read.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        names = [Path(name).name for name in archive.namelist()]
    if 'constants.pkl' in names:
        raise ValueError(
            f'{path} is a TorchScript program, and no file of weights by name. If you trust it, '
            'convert it with torch.save(torch.jit.load(path).state_dict(), new_path).'
        )
    if names and 'data.pkl' not in names and b'data.pkl' not in head:
        raise ValueError(
            f'{path} is a zip archive of {names[:3]}, which torch.save has not written. Unpack it, '
            'or convert it with the program that wrote it.'
        )
