"""The one owner of a checkpoint folder: write, then link, then delete.

Every checkpoint carries a rising serial number and its own plan, the links to set and
the files to delete. So "newest" stays well defined after a back-off, and a resume can
finish whatever a killed job left half done.
"""

import contextlib
import errno
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from padertrainer.checkpoint import files, parts, retention
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.retention import LATEST, iteration_of


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._serial: int | None = None
        self._iterations = {i for i in map(iteration_of, self._files()) if i is not None}
        self._discarded: set[str] = set()
        self._links: dict[str, str] = {}

    def _names(self) -> list[str]:
        return sorted(os.listdir(self.folder)) if self.folder.is_dir() else []

    def _files(self) -> list[str]:
        """Like `_names`, without folders and links that lead nowhere."""
        if not self.folder.is_dir():
            return []
        with os.scandir(self.folder) as entries:
            return sorted(entry.name for entry in entries if _is_file(entry))

    def _is_link_name(self, name: str) -> bool:
        return name == LATEST or (name.startswith('ckpt_best_') and name.endswith('.pth'))

    def _target(self, name: str) -> str | None:
        path = self.folder / name
        return Path(os.readlink(path)).name if path.is_symlink() else None

    def candidates(self) -> list[str]:
        """Return the files that a run could resume from; a copied link counts as one."""
        names = [n for n in self._files() if iteration_of(n) is not None or self._is_link_name(n)]
        names = [n for n in names if not self._is_link_name(n) or self._target(n) is None]
        latest = self._target(LATEST)
        if latest and (self.folder / LATEST).is_file() and latest not in names:
            names.append(LATEST)
        return names

    def holds_progress(self) -> bool:
        """Whether starting over would lose anything."""
        return self._iterations != {0} and bool(self.candidates())

    def start_over(self) -> None:
        """Forget the links of a run that never got beyond iteration 0."""
        self._serial = 0
        self._remove_temporaries()
        for name in filter(self._is_link_name, self._names()):
            if self._target(name) is not None:
                (self.folder / name).unlink()

    def _remove_temporaries(self) -> None:
        for path in self.folder.glob('.ckpt_*.tmp'):
            with contextlib.suppress(OSError):
                path.unlink()

    def by_age(self) -> tuple[list[str], list[str]]:
        """Return the readable candidates, newest first, and the unreadable ones."""
        ages, unreadable = {}, []
        latest = self._target(LATEST)
        for name in self.candidates():
            try:
                serial, iteration = files.age(f'{self.folder}/{name}') or self._read_age(name)
            except Exception:  # `newest` finds out why
                unreadable.append(name)
                continue
            linked = name in (latest, LATEST) and not serial  # padertorch has no serials
            ages[name] = (serial, linked, iteration, iteration_of(name) is not None)
        self._serial = max((age[0] for age in ages.values()), default=0)
        return sorted(ages, key=ages.__getitem__, reverse=True), unreadable

    def _read_age(self, name: str) -> tuple[int, int]:
        header = files.peek(self.folder / name)
        return int(header.get('store', {}).get('serial', 0)), int(header['iteration'])

    def newest(self, map_location: Any = 'cpu') -> tuple[Path, dict[str, Any]]:
        """Return the newest intact checkpoint, with a warning about what was passed over.

        Only damage and bystanders are: any other fault of the newest file is an error.
        """
        readable, unreadable = self.by_age()
        if not readable and not unreadable:
            raise FileNotFoundError(
                f'There is no checkpoint in {self.folder}. Check storage_dir, '
                "or pass resume='auto' to start a new run when there is none."
            )
        damage, latest = [], self._target(LATEST)
        # Without a serial number, only the link and the name can say that a file is the newest.
        reached = (iteration_of(latest or readable[0]) or 0) if readable else -1
        for name in unreadable + readable:
            may_be_newest = name in (latest, LATEST) or (iteration_of(name) or -1) > reached
            try:
                checkpoint = files.load(self.folder / name, map_location)
                check_entries(checkpoint, self.folder / name)
            except (files.DamagedCheckpoint, ValueError, OSError) as error:
                is_ours = may_be_newest or name not in unreadable
                if is_ours and not isinstance(error, files.DamagedCheckpoint):
                    raise
                damage.append(str(error).rstrip('.'))
                continue
            if name in unreadable:  # it could not be read a moment ago
                if name in self.by_age()[1]:
                    raise OSError(errno.EIO, f'{self.folder / name} can be read only at times')
                return self.newest(map_location)
            if damage:
                warnings.warn(f'Using {name}, passing over: {"; ".join(damage)}.', stacklevel=2)
            elif latest not in (None, name) and name != LATEST:
                warnings.warn(
                    f'{LATEST} points to {latest}, but the newest checkpoint is '
                    f'{name}, which is used. To go back, move the newer files away.',
                    stacklevel=2,
                )
            return self.folder / name, checkpoint
        raise files.DamagedCheckpoint(
            f'No checkpoint is intact: {"; ".join(damage)}. Restore one from a backup.'
        )

    def is_intact(self, name: str) -> bool:
        try:
            files.verify(self.folder / name)
        except (files.DamagedCheckpoint, FileNotFoundError):
            return False
        return True

    def restore_from_copy(self, name: str, link: str) -> bool:
        """Bring the file `name` back if `link` is an intact copy of it."""
        if self._target(link) is not None or not self.is_intact(link):
            return False
        iteration = files.peek(self.folder / link).get('iteration')
        if retention.file_name(iteration) != name:
            return False
        files.duplicate(self.folder / link, self.folder / name)
        self._iterations.add(iteration)
        return True

    def recover(self, path: Path, iteration: int, plan: Mapping[str, Any]) -> None:
        """Finish the save of the checkpoint at `path`, which a run now resumes from."""
        self._remove_temporaries()
        name = path.name
        if self._is_link_name(name):
            name = retention.file_name(iteration)
            files.duplicate(path.resolve(), self.folder / name)
            self._iterations.add(iteration)
        self.link({LATEST: name})
        self._delete([n for n in plan.get('delete', ()) if n != name])

    def discard_with_next_save(self, name: str) -> None:
        """The file then goes whatever `keep_last` is, and takes no other file's place."""
        self._discarded.add(name)

    def plan(
        self,
        name: str,
        links: Mapping[str, str | None],
        wanted: Collection[str],
        keep_last: int | None,
        rolled_back: bool,
    ) -> dict[str, Any]:
        """Return what a checkpoint carries under 'store'; see `retention.obsolete`."""
        if self._serial is None:
            self.by_age()
        self._serial = (self._serial or 0) + 1
        links = {**links, LATEST: name}
        iteration = iteration_of(name)
        delete = []
        if iteration is not None:
            extra, self._discarded = self._discarded - {name, *wanted}, set()
            regular = self._iterations - set(map(iteration_of, extra))
            delete = [
                *extra,
                *retention.obsolete(regular, iteration, wanted, keep_last, rolled_back),
            ]
        if delete:  # a link that is not ours, a user's or an earlier metric's, keeps its file
            others = [n for n in self._names() if n not in links and iteration_of(n) is None]
            pinned = set(map(self._target, others))
            delete = [n for n in delete if n not in pinned]
        return {'serial': self._serial, 'links': links, 'delete': delete}

    def commit(self, state: dict[str, Any]) -> None:
        """Write encoded `state` and carry out its plan."""
        plan = state['store']
        name = plan['links'][LATEST]
        files.save(state, self.folder / name)
        if (iteration := iteration_of(name)) is not None:
            self._iterations.add(iteration)
        # Where links are copies, those of an overwritten file are out of date.
        self._links = {link: target for link, target in self._links.items() if target != name}
        self.link(plan['links'])
        self._delete(plan['delete'])
        parts.sweep(self.folder, state, files.peek)

    def link(self, links: Mapping[str, str | None]) -> None:
        for name, target in links.items():
            if target is None:
                was_ours = self._links.pop(name, '')
                if was_ours or self._target(name) is not None:
                    (self.folder / name).unlink(missing_ok=True)
            elif self._links.get(name) != target or not (self.folder / name).exists():
                files.link(self.folder / name, target)
                self._links[name] = target
        files.sync_folder(self.folder)

    def _delete(self, names: Collection[str]) -> None:
        for name in names:
            if (iteration := iteration_of(name)) is not None:
                with contextlib.suppress(OSError):
                    (self.folder / name).unlink()
                self._iterations.discard(iteration)
