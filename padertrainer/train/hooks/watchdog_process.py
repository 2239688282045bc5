"""The process that WatchdogHook starts. It runs as a script, on the standard library alone."""

import contextlib
import os
import re
import signal
import sys
import time

# Wait this long before ending a rank, so that the others can report too. torchrun ends all ranks
# once one has exited.
_SECONDS_FOR_PEERS = 2
#: The innermost frame of the stack that matches one of these tells what the process is doing.
_ACTIVITIES = {
    r'padertrainer/(_ranks/.*|.*/reducer)\.py|distributed_c10d': 'a collective',
    r'saving/(checkpoints|writer)\.py': 'saving or loading a checkpoint',
    r'evaluation/evaluator\.py': 'validation',
    r'inputs/train_data\.py|distributed/uneven_data\.py': 'loading data',
    r'train/update\.py.* in (call_)?backward$': 'backward',
    r'train/(manual_)?update\.py.* in (\w+_step|step|apply_gradients)$': 'the optimizer',
    r'train/(manual_)?update\.py.* in compute$': 'forward',
    r'train/(pre_step|stages|run|update)\.py': 'a hook',
}


def activity(stacks: str) -> str:
    threads = stacks.split('\n\n')
    training = [thread for thread in threads if 'padertrainer/train/trainer.py' in thread]
    for line in (training or threads)[-1].splitlines():
        for pattern, name in _ACTIVITIES.items():
            if re.search(pattern, line):
                return name
    return 'something else'


def _stacks(pid: int, file: int, number: int) -> str:
    os.ftruncate(file, 0)
    os.kill(pid, number)
    size = 0
    for _ in range(50):
        time.sleep(0.1)
        if 0 < size == os.fstat(file).st_size:
            break
        size = os.fstat(file).st_size
    return os.pread(file, size, 0).decode(errors='replace')


def watch(
    pid: int, rank: int, seconds: float, counter: int, file: int, show: int, end: int
) -> None:
    nap = min(seconds / 10, 1)
    progress, naps, has_reported = b'', 0, False
    while os.getppid() == pid:
        # Count naps and do not read a clock, so that the time in which the job is suspended does
        # not count.
        time.sleep(nap)
        before, progress = progress, os.pread(counter, 8, 0)
        naps, has_reported = (naps + 1, has_reported) if before == progress else (0, False)
        if naps * nap < seconds or has_reported:
            continue
        stacks, has_reported = _stacks(pid, file, show), True
        fate = f'It ends with the status {end}.' if end else 'It keeps waiting.'
        with contextlib.suppress(OSError):
            sys.stderr.write(
                f'\nRank {rank} has finished no batch for {seconds:g} s, and is in: '
                f'{activity(stacks)}. {fate}\n{stacks}\n'
            )
            sys.stderr.flush()
        for number, pause in ((end, _SECONDS_FOR_PEERS), (signal.SIGKILL, 10)) if end else ():
            for _ in range(10 * pause):
                time.sleep(0.1)
                if os.getppid() != pid:
                    return
            os.kill(pid, number)


if __name__ == '__main__':
    # Outlive the signals that stop the run, because the save after them may stall too.
    for name in ('SIGINT', 'SIGTERM', 'SIGUSR1', 'SIGUSR2', 'SIGXCPU'):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    parent, own_rank, limit, *rest = sys.argv[1:]
    watch(int(parent), int(own_rank), float(limit), *map(int, rest))
