"""The command line. It reads run folders, and needs none of the code that wrote them."""

import argparse
import contextlib
import math
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from padertrainer import _streams
from padertrainer._checks import whole
from padertrainer.cli import export, plot, status, table, updates
from padertrainer.cli.printing import note, say
from padertrainer.history import mailbox, results
from padertrainer.history.folder import RunFolder


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        'padertrainer', description='Look at runs of padertrainer or padertorch, also in progress.'
    )
    commands = parser.add_subparsers(dest='command', required=True)
    overview = commands.add_parser('status', help='state, counters, scores and settings')
    overview.add_argument('--json', action='store_true', help='print a list of objects')
    overview.add_argument(
        '--verify', action='store_true', help='check every file against its checksums'
    )
    means = commands.add_parser('table', help='scores as means over the seeds')
    means.add_argument(
        '--metrics', nargs='+', metavar='TAG', help='such as test/loss; default: all scores'
    )
    means.add_argument('--format', choices=table.FORMATS, default='text')
    picture = commands.add_parser('plot', help='training and validation curves')
    picture.add_argument('-o', '--output', type=Path, default='curves.png', help='an image file')
    picture.add_argument(
        '--metrics', nargs='+', metavar='KEY', help='default: all validation metrics'
    )
    picture.add_argument(
        '--x', default='iteration', metavar='UNIT', help='epoch, or such as counts/hours'
    )
    weights = commands.add_parser('export', help='the weights as a plain file')
    weights.add_argument('-o', '--output', type=Path, required=True, help='.safetensors or .pth')
    weights.add_argument(
        '--checkpoint', metavar='best|latest|average[:N]|FILE', help='default: best, or else latest'
    )
    weights.add_argument('--module', metavar='NAME', help='only this submodule, without its prefix')
    spikes = commands.add_parser('spikes', help='the worst updates first')
    spikes.add_argument('--top', type=int, default=20, metavar='N', help='default: 20')
    diff = commands.add_parser('diff', help='where two runs part, and their different settings')
    request = commands.add_parser('ask', help='have a running job do something')
    for command in (weights, spikes, diff, request):
        command.add_argument('run', type=Path, metavar='RUN', help='a storage_dir')
    diff.add_argument('other', type=Path, metavar='OTHER', help='a second storage_dir')
    request.add_argument('action', choices=['save', 'validate', 'stop', 'lr'])
    request.add_argument('factor', nargs='?', metavar='FACTOR', help='for lr, such as 0.5')
    for command in (spikes, diff):
        command.add_argument('--json', action='store_true', help='print JSON')
    for command in (overview, means, picture):
        command.add_argument('runs', nargs='+', type=Path, metavar='RUN', help='a storage_dir')
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if it printed any problem, and else 0."""
    options = _parser().parse_args(arguments)
    try:
        problems = _look(options) if 'runs' in options else _act(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _streams.Forgiving(sys.stdout, 'stdout').discard_output()
        return 0
    for problem in problems:
        note(problem)
    return int(bool(problems))


def _request(action: str, factor: str | None) -> dict[str, str | float]:
    if action != 'lr':
        if factor is not None:
            raise ValueError(f'{action} takes no FACTOR, but got {factor!r}. Leave it out.')
        return {'action': action}
    with contextlib.suppress(ValueError):
        if 0 < (number := float(factor or '')) < math.inf:
            return {'action': action, 'factor': number}
    raise ValueError(f'lr needs a FACTOR above 0, such as 0.5, but got {factor or "none"}.')


def _act(options: argparse.Namespace) -> list[str]:
    try:
        if options.command == 'export':
            export.export(options.run, options.output, options.checkpoint, options.module)
        elif options.command == 'spikes':
            updates.show_spikes(options.run, whole('--top', options.top, 1), options.json)
        elif options.command == 'diff':
            updates.show_diff(options.run, options.other, options.json)
        else:
            request = _request(options.action, options.factor)
            say(mailbox.ask(options.run.expanduser(), request))
    except BrokenPipeError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, pickle.UnpicklingError) as error:
        return [str(error).splitlines()[0]]
    return []


def _look(options: argparse.Namespace) -> list[str]:
    runs, described, problems = [], [], []
    # A run that is given twice, as through a link, must count once.
    for path in {os.path.realpath(x.expanduser()): x for x in options.runs}.values():
        try:
            run = RunFolder(path, verify=getattr(options, 'verify', False))
            if options.command == 'status':
                described.append(status.describe(run))
            elif options.command == 'plot':
                run.rankings()  # a checkpoint that is refused costs only this run
            elif run.is_complete:
                results.scores_of(run)
            runs.append(run)
        except (OSError, ValueError) as error:
            problems.append(str(error))
    try:
        if options.command == 'status':
            status.show(described, options.json)
        elif runs and options.command == 'table':
            table.show(runs, options.metrics, options.format)
        elif runs:
            output = options.output if options.output.suffix else Path(f'{options.output}.png')
            plot.draw(runs, options.metrics, output, options.x)
            say(f'Wrote {output}')
    except BrokenPipeError:
        raise
    except (OSError, ValueError, ImportError) as error:
        problems.append(str(error))
    return [problem for run in runs for problem in run.problems] + problems
