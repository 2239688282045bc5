"""The one owner of a checkpoint folder: write, then link, then delete.

Every checkpoint holds an increasing serial number, which identifies the newest file even after a
rollback. It also holds its plan: the links to set and the files to delete. A resume can therefore
finish a save that a killed job left half done.
"""

import contextlib
import dataclasses
import errno
import itertools
import math
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from padertrainer.checkpoint import files, migrations, parts, retention
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.retention import LATEST, UNLESS_ROTATED, Cause, Keepers, iteration_of


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False


@dataclasses.dataclass
class Retention:
    """Which files a save links and keeps. With the defaults it deletes none."""

    links: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    #: The keepers that are present. None outside a run, where the last run's remain.
    keepers: Keepers | None = None
    keep_last: int | None = None
    cause: Cause = Cause.REGULAR
    #: The keeper of the new file, besides the hooks.
    keeper: str | None = UNLESS_ROTATED


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._serial: int | None = None
        names = self._files()
        self._iterations = {i for i in map(iteration_of, names) if i is not None}
        self._abandoned = set(filter(retention.is_abandoned, names))
        #: The file that this run last saved or resumed from, and the last such file that was a
        #: regular checkpoint (see `Cause`).
        self.latest: str | None = None
        self.regular: str | None = None
        #: The files that were saved on a signal since the last regular checkpoint, oldest first.
        self._by_signal: list[str] = []
        self._by_timer: str | None = None
        self._kept: Keepers | None = None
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

    def target(self, name: str) -> str | None:
        """Return the name of the file that the link `name` points to, or None if it is no link."""
        path = self.folder / name
        return Path(os.readlink(path)).name if path.is_symlink() else None

    def real_name(self, name: str) -> str:
        """Return the name of the file in this folder that `name` is a link to, or else `name`."""
        target = self.target(name) or name
        is_here = (self.folder / target).resolve() == (self.folder / name).resolve()
        return target if is_here else name

    def candidates(self) -> list[str]:
        """Return the files that a run could resume from. A copy in place of a link counts too."""
        present = self._files()
        names = [n for n in present if iteration_of(n) is not None or self._is_link_name(n)]
        names = [n for n in names if not self._is_link_name(n) or self.target(n) is None]
        names += filter(retention.is_abandoned, present)
        latest = self.target(LATEST)
        if latest and (self.folder / LATEST).is_file() and latest not in names:
            names.append(LATEST)
        return names

    def holds_progress(self) -> bool:
        """Whether starting over would lose anything."""
        return self._iterations != {0} and bool(self.candidates())

    def start_over(self) -> None:
        """Delete the files of a run that has saved nothing but its start."""
        self._serial, self._kept = 0, {}
        self._remove_temporaries()
        for name in filter(self._is_link_name, self._names()):
            if self.target(name) is not None:
                (self.folder / name).unlink()
        self._delete(list(map(retention.file_name, self._iterations)))

    def _remove_temporaries(self) -> None:
        for path in self.folder.glob('.ckpt_*.tmp'):
            with contextlib.suppress(OSError):
                path.unlink()

    def by_age(self) -> tuple[list[str], list[str]]:
        """Return the readable candidates, newest first, and the unreadable ones."""
        ages, unreadable = {}, []
        latest = self.target(LATEST)
        for name in self.candidates():
            try:
                serial, iteration = files.age(f'{self.folder}/{name}') or self._read_age(name)
            except Exception:  # `newest` loads the file and reports the reason.
                unreadable.append(name)
                continue
            # padertorch's files have no serial number, so ckpt_latest.pth tells which is newest.
            linked = name in (latest, LATEST) and not serial
            is_current = not retention.is_abandoned(name)  # an abandoned file is the last resort
            ages[name] = (is_current, serial, linked, iteration, iteration_of(name) is not None)
        self._serial = max((age[1] for age in ages.values()), default=0)
        return sorted(ages, key=ages.__getitem__, reverse=True), unreadable

    def _read_age(self, name: str) -> tuple[int, int]:
        header = files.peek(self.folder / name)
        return int(header.get('store', {}).get('serial', 0)), int(header['iteration'])

    def newest(self, map_location: Any = 'cpu') -> tuple[Path, dict[str, Any]]:
        """Return the path and content of the newest intact checkpoint, and warn of skipped files.

        Only damaged files, and files that are not this run's checkpoints, are skipped. Any other
        problem with the newest file raises an error.
        """
        readable, unreadable = self.by_age()
        if not readable and not unreadable:
            raise FileNotFoundError(
                f'There is no checkpoint in {self.folder}. Check storage_dir, '
                "or pass resume='auto' to start a new run when there is none."
            )
        damage, latest = [], self.target(LATEST)
        if readable and latest != readable[0] and (chosen := self.chosen_by_the_user()):
            readable.insert(0, chosen if chosen in readable else LATEST)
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
            # The file was unreadable a moment ago, so sort the files by age again.
            if name in unreadable:
                if name in self.by_age()[1]:
                    raise OSError(
                        errno.EIO,
                        f'{self.folder / name} can be read only at times. Check the file system, '
                        'and try again.',
                    )
                return self.newest(map_location)
            if damage:
                warnings.warn(
                    f'Using {name}, passing over files that cannot be loaded: {"; ".join(damage)}.',
                    stacklevel=2,
                )
            return self.folder / name, checkpoint
        raise files.DamagedCheckpoint(
            f'No checkpoint is intact: {"; ".join(damage)}. Restore one from a backup.'
        )

    def chosen_by_the_user(self) -> str | None:
        """Return the earlier file that the user has pointed ckpt_latest.pth to, if any.

        A job that is killed between writing a file and linking it also leaves the link behind.
        """
        target, link = self.target(LATEST), self.folder / LATEST
        newest = next(iter(self.by_age()[0]), None) if target and link.is_file() else None
        if newest in (None, LATEST, target) or not all(map(self.is_intact, (newest, LATEST))):
            return None
        previous = files.peek(self.folder / newest).get('store', {}).get('previous', target)
        is_newer = link.lstat().st_mtime_ns > (self.folder / newest).stat().st_mtime_ns
        return target if is_newer or previous != target else None

    def is_intact(self, name: str) -> bool:
        try:
            files.verify(self.folder / name)
        except (files.DamagedCheckpoint, FileNotFoundError):
            return False
        return True

    def restore_from_copy(self, name: str, link: str) -> bool:
        """Bring the file `name` back if `link` is an intact copy of it."""
        if self.target(link) is not None or not self.is_intact(link):
            return False
        iteration = files.peek(self.folder / link).get('iteration')
        if retention.file_name(iteration) != name:
            return False
        files.duplicate(self.folder / link, self.folder / name)
        self._iterations.add(iteration)
        return True

    def recover(self, path: Path, checkpoint: Mapping[str, Any]) -> Cause:
        """Finish the save of the checkpoint at `path`, and return why it was saved."""
        self._remove_temporaries()
        name, iteration, plan = path.name, int(checkpoint['iteration']), checkpoint.get('store', {})
        if self._is_link_name(name) or retention.is_abandoned(name):
            name = retention.file_name(iteration)
            files.duplicate(path.resolve(), self.folder / name)
            self._iterations.add(iteration)
        self.latest, self.regular = name, plan.get('regular', name)
        self._by_signal = list(plan.get('by_signal', ()))
        self.link({LATEST: name})
        self._delete([n for n in plan.get('delete', ()) if n != name])
        cause = Cause(plan.get('cause', 'regular'))
        self._by_timer = name if cause is Cause.TIMER else None
        self._kept = kept = migrations.keepers_in(checkpoint)
        # No keeper is known for the other files, so only an explicit `keep_last` deletes them.
        known = {name, self.regular, *self._by_signal, *itertools.chain(*kept.values())}
        others = [x for x in map(retention.file_name, self._iterations) if x not in known]
        kept[UNLESS_ROTATED] = [*kept.get(UNLESS_ROTATED, ()), *others]
        return cause

    def set_aside(self, name: str, in_use: Collection[str]) -> str:
        """Give a file a second name and return it. A save deletes that name once it is unranked."""
        stem = f'{name.removesuffix(".pth")}_abandoned'
        names = (f'{stem}_{n}.pth' if n > 1 else f'{stem}.pth' for n in itertools.count(1))
        new = next(new for new in names if new not in in_use)
        files.duplicate(self.folder / name, self.folder / new)
        self._abandoned.add(new)
        return new

    def discard_with_next_save(self, name: str) -> None:
        """Have the next save delete the file, and not count it for `keep_last`."""
        self._discarded.add(name)

    def _keepers_after(self, name: str, wish: Retention, rolled_back: bool) -> Keepers:
        if self._kept is None:  # outside a run
            newest = self.by_age()[0][:1]
            self._kept = (
                migrations.keepers_in(files.peek(self.folder / newest[0])) if newest else {}
            )
        before = {k: [x for x in v if x not in self._discarded] for k, v in self._kept.items()}
        if wish.keeper is not None:
            before.setdefault(wish.keeper, []).append(name)
        last = (iteration_of(name) or 0) if rolled_back else math.inf
        return retention.keepers(before, before if wish.keepers is None else wish.keepers, last)

    def plan(self, name: str, wish: Retention, rolled_back: bool) -> dict[str, Any]:
        """Return what a checkpoint carries under 'store'; see `retention.obsolete`.

        A signal must not change which files the run has later. So files that are saved on a signal
        count towards `keep_last` only among themselves, and the next regular save deletes them.
        """
        if self._serial is None:
            self.by_age()
        self._serial = (self._serial or 0) + 1
        kept_before = self._kept or {}
        self._kept = self._keepers_after(name, wish, rolled_back)
        wanted, keep_last = set(itertools.chain(*self._kept.values())), wish.keep_last
        links, cause, previous = {**wish.links, LATEST: name}, wish.cause, self.target(LATEST)
        by_signal = [other for other in self._by_signal if other != name]
        delete, self._discarded = [*self._discarded, *filter(None, [self._by_timer])], set()
        self._by_timer = name if cause is Cause.TIMER else None
        if cause is Cause.SIGNAL:
            by_signal.append(name)
            delete += by_signal[:-keep_last] if keep_last else []
        elif cause is not Cause.TIMER and (iteration := iteration_of(name)) is not None:
            delete += by_signal if keep_last else []
            counted = self._iterations - set(map(iteration_of, delete))
            delete += retention.obsolete(counted, iteration, wanted, keep_last, rolled_back)
            delete += self._abandoned if wish.keepers is not None else ()
            by_signal = []
        delete = [other for other in delete if other != name and other not in wanted]
        if cause in (Cause.SIGNAL, Cause.TIMER):
            # Only a regular save deletes the files that a hook no longer needs. Keep them listed
            # until then, as a resume takes an unlisted file for the user's and never deletes it.
            for keeper in kept_before.keys() & (wish.keepers or {}).keys():
                if released := sorted(set(kept_before[keeper]) - wanted - set(delete)):
                    self._kept.setdefault(keeper, []).extend(released)
        self._by_signal = [other for other in by_signal if other not in delete]
        self.latest, self.regular = name, name if cause is Cause.REGULAR else self.regular
        # Keep any file that another link points to: a user's link, or one for an earlier metric.
        if delete:
            others = [n for n in self._names() if n not in links and iteration_of(n) is None]
            pinned = set(map(self.target, others))
            delete = [n for n in delete if n not in pinned]
        return {
            'serial': self._serial,
            'links': links,
            'delete': delete,
            'cause': cause.value,
            'regular': self.regular,
            'previous': previous,
            'by_signal': list(self._by_signal),
            'keepers': {keeper: list(names) for keeper, names in self._kept.items()},
        }

    def commit(self, state: dict[str, Any]) -> None:
        """Write encoded `state` and carry out its plan."""
        plan = state['store']
        name = plan['links'][LATEST]
        files.save(state, self.folder / name)
        if (iteration := iteration_of(name)) is not None:
            self._iterations.add(iteration)
        # On file systems without symbolic links, a link is a copy. Renew the copies of the file
        # that was just overwritten.
        self._links = {link: target for link, target in self._links.items() if target != name}
        self.link(plan['links'])
        self._delete(plan['delete'])
        parts.sweep(self.folder, state, files.peek)

    def link(self, links: Mapping[str, str | None]) -> None:
        for name, target in links.items():
            if target is None:
                was_ours = self._links.pop(name, '')
                if was_ours or self.target(name) is not None:
                    (self.folder / name).unlink(missing_ok=True)
            elif self._links.get(name) != target or not (self.folder / name).exists():
                files.link(self.folder / name, target)
                self._links[name] = target
        files.sync_folder(self.folder)

    def _delete(self, names: Collection[str]) -> None:
        for name in names:
            if (iteration := iteration_of(name)) is not None or retention.is_abandoned(name):
                with contextlib.suppress(OSError):
                    (self.folder / name).unlink()
                self._iterations -= {iteration}
                self._abandoned.discard(name)
