"""Writing one file so that it is whole or absent, and reading it back with checks."""

import argparse
import contextlib
import errno
import os
import pickle
import shutil
import struct
import time
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from padertrainer import _torch
from padertrainer.checkpoint import parts
from padertrainer.checkpoint.entries import check_size
from padertrainer.checkpoint.migrations import check_version
from padertrainer.compat import old_files

T = TypeVar('T')
_AGE_MARK = b'padertrainer age '


class DamagedCheckpoint(RuntimeError):
    """The bytes of the file are not the ones that were written."""


def temporary_name(path: Path) -> Path:
    """Return a name that no other writer has, on any machine."""
    return path.with_name(f'.{path.name[:50]}.{uuid.uuid4().hex[:12]}.tmp')


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(path: Path, create: Callable[[Path], None]) -> None:
    temporary = temporary_name(path)
    try:
        create(temporary)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)


def write_whole(path: Path, write: Callable[[Any], Any]) -> None:
    """Let `write` fill a file that takes the place of `path` once it is on the disk."""

    def create(temporary: Path) -> None:
        with open(temporary, 'wb') as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())

    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, create)
    sync_folder(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    write_whole(path, lambda file: file.write(content))


def _copy(source: Path, path: Path) -> None:
    with open(source, 'rb') as original:
        write_whole(path, lambda file: shutil.copyfileobj(original, file))


def unshare(path: Path) -> None:
    """Call it before appending, which would else change a copy that `cp -al` has made too."""
    if path.exists() and path.stat().st_nlink > 1:
        _copy(path, path)


def _save_with_age(state: Any, file: Any) -> None:
    """Save `state`, and repeat its serial number and iteration in the zip file's comment.

    `age` can then read both without unpickling the file.
    """
    torch.save(state, file)
    if isinstance(state, dict) and 'store' in state and isinstance(state.get('iteration'), int):
        age = struct.pack('<qq', state['store']['serial'], state['iteration'])
        comment = _AGE_MARK + age.hex().encode() + b'%08x' % zlib.crc32(age)
        file.flush()
        with open(file.name, 'rb') as written:
            written.seek(-22, os.SEEK_END)
            is_archive = written.read(4) == b'PK\x05\x06'  # torch's legacy format is no zip file.
        if is_archive:
            file.seek(-2, os.SEEK_END)
            file.write(struct.pack('<H', len(comment)) + comment)


def age(path: Path | str) -> tuple[int, int] | None:
    """Return the serial number and the iteration from the file's last bytes, if they are there."""
    size = len(_AGE_MARK) + 40
    try:
        with open(path, 'rb', buffering=0) as file:
            file.seek(-size, os.SEEK_END)
            tail = file.read(size)
        content = bytes.fromhex(tail[-40:-8].decode())
    except (OSError, ValueError):
        return None
    is_sound = tail.startswith(_AGE_MARK) and tail[-8:] == b'%08x' % zlib.crc32(content)
    return struct.unpack('<qq', content) if is_sound else None


def save(state: Any, path: Path) -> None:
    """Write encoded `state`, with one retry. A failure leaves `path` as it was."""
    for last_try in (False, True):
        try:
            return write_whole(path, lambda file: _save_with_age(state, file))
        except (OSError, RuntimeError) as error:
            # torch wraps the file's OSError in a RuntimeError. Report the OSError.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            if last_try:
                message = f'Cannot write {path}: {cause}. The earlier checkpoints are intact.'
                raise OSError(getattr(cause, 'errno', None) or errno.EIO, message) from error
            warnings.warn(f'Writing {path} failed: {cause}. Trying once more.', stacklevel=2)


def duplicate(source: Path, path: Path) -> None:
    """Give `source` a second name, by a hard link or else by a copy."""
    try:
        _replace(path, lambda temporary: os.link(source, temporary))
    except OSError:
        _copy(source, path)


def link(path: Path, target: str) -> None:
    """Point `path` to its neighbour `target` in one step."""
    try:
        _replace(path, lambda temporary: os.symlink(target, temporary))
    except (OSError, NotImplementedError):
        duplicate(path.with_name(target), path)


def _head(path: Path) -> bytes:
    with open(path, 'rb') as file:
        return file.read(1024)


def first_bytes(path: Path) -> bytes:
    return _read_patiently(path, lambda: _head(path))


def is_legacy(head: bytes) -> bool:
    """Return whether a file begins with the pickled magic number of torch's legacy format."""
    return head.startswith(b'\x80') and b'\x8a\x0al\xfc' in head[:16]


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b'version https://git-lfs.github.com/spec/')


def _read_patiently(path: Path, read: Callable[[], T]) -> T:
    """Return `read()`. Try up to three times, because network file systems fail at times.

    torch and zipfile report a failed read as a damaged file. So DamagedCheckpoint is raised only if
    all bytes of the file can be read. Otherwise the OSError is raised.
    """
    for pause in (0.0, 0.5):
        try:
            return read()
        except FileNotFoundError:
            raise
        except (OSError, RuntimeError) as error:
            time.sleep(pause if isinstance(error, OSError) else 0)
    try:
        return read()
    except DamagedCheckpoint as error:
        with open(path, 'rb') as file:
            while file.read(1 << 22):
                pass
        cause = error.__cause__
        while cause is not None and not _is_out_of_reach(cause):
            cause = cause.__context__
        raise cause or error from None


def _is_out_of_reach(error: BaseException) -> bool:
    """Return whether `error` is a failure to read, which says nothing about the file's content.

    EINVAL does not count, because it comes from a seek to a damaged offset.
    """
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def verify(path: Path) -> None:
    """Raise DamagedCheckpoint unless each record and each part matches its checksum."""
    _read_patiently(path, lambda: _verify(path))
    try:
        content = peek(path)
    except (pickle.UnpicklingError, RuntimeError, ValueError):
        # The checksums match. `load` reports why the content is unusable.
        return
    _verify_parts(path, content)


def _verify_parts(path: Path, content: Any) -> None:
    def check() -> None:
        if fault := parts.damage(path, content):
            raise DamagedCheckpoint(f'{path} is damaged: {fault}')

    _read_patiently(path, check)


def _verify(path: Path) -> None:
    head = _head(path)
    if is_lfs_pointer(head):
        raise DamagedCheckpoint(
            f'{path} is only a Git LFS pointer to the weights. Fetch them with git lfs pull.'
        )
    if is_legacy(head):  # The legacy format has no checksums.
        return
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
            if not {'data.pkl', 'version'} <= names:
                raise zipfile.BadZipFile('its index is incomplete')
            # After `set_crc32_options(False)`, torch writes 0 for each checksum.
            has_checksums = any(record.CRC for record in archive.infolist())
            for record in archive.infolist() if has_checksums else ():
                # torch would silently read no data from a record that is flagged as a folder.
                if record.external_attr & 0x10:
                    raise zipfile.BadZipFile(f'{record.filename} is marked as a folder')
                with archive.open(record) as content:
                    while content.read(1 << 22):
                        pass
    except Exception as error:
        if _is_out_of_reach(error):
            raise
        raise DamagedCheckpoint(f'{path} is damaged: {error}') from error


def _torch_load(path: Path, **options: Any) -> Any:
    if path.suffix != '.safetensors':
        return torch.load(path, **options)
    with open(path, 'rb') as file:  # Given the name, torch would go by its suffix.
        return torch.load(file, **{**options, 'mmap': False})


def _unpickle(path: Path, **options: Any) -> Any:
    try:
        return _torch_load(path, weights_only=True, **options)
    except pickle.UnpicklingError:
        allowed = torch.serialization.get_safe_globals()
        harmless = [*old_files.safe_globals(), argparse.Namespace]  # timm saves its arguments
        needed = [value for value in harmless if value not in allowed]
        with torch.serialization.safe_globals(needed):
            return _torch_load(path, weights_only=True, **options)


def peek(path: Path) -> Any:
    """Return the content, without verifying its checksums or reading the tensors."""
    content = _read_patiently(
        path, lambda: _unpickle(path, map_location='cpu', mmap=not is_legacy(_head(path)))
    )
    check_size(content, path)
    return content


def load(
    path: Path,
    map_location: Any = 'cpu',
    weights_only: bool = True,
    join: parts.Join = parts.joined,
) -> Any:
    """Return the verified, still encoded content of a checkpoint."""
    _read_patiently(path, lambda: _verify(path))
    try:
        checkpoint = _read_patiently(path, lambda: _load(path, map_location, weights_only))
    except DamagedCheckpoint:
        if map_location in ('cpu', 'meta'):
            raise
        _load(path, 'meta', weights_only)
        # The file is intact, so `map_location` is at fault. Load again to raise torch's own error.
        checkpoint = _unpickle(path, map_location=map_location)
    check_size(checkpoint, path)
    check_version(checkpoint, path)
    _verify_parts(path, checkpoint)
    if parts.name_in(checkpoint) and map_location != 'meta':
        return join(path, checkpoint, map_location)
    return checkpoint


def _load(path: Path, map_location: Any, weights_only: bool) -> Any:
    try:
        if not weights_only:
            return _torch_load(path, map_location=map_location, weights_only=False)
        return _unpickle(path, map_location=map_location)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and weights_only:
            raise ValueError(
                f'{path} holds objects that could run code when they are loaded. If you trust it, '
                'allow the class named above with torch.serialization.add_safe_globals, or pass '
                "weights_only=False to a model's load_checkpoint."
            ) from error
        if isinstance(error, (ImportError, AttributeError)) and not weights_only:
            raise ValueError(
                f'{path} holds an object whose class cannot be found: {error}. Install or import '
                'the code that wrote the file.'
            ) from error
        if _is_out_of_reach(error) or _torch.is_out_of_memory(error):
            raise
        if map_location == 'meta':  # Some tensors, such as sparse ones, cannot be loaded there.
            return _load(path, 'cpu', weights_only)
        raise DamagedCheckpoint(f'{path} is damaged: {error}'.splitlines()[0]) from error
