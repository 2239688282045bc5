"""The command line. It reads run folders, and needs none of the code that wrote them."""

import argparse
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from padertrainer.cli import export, plot, status
from padertrainer.cli.folder import RunFolder, printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        'padertrainer', description='Look at runs of padertrainer or padertorch, also in progress.'
    )
    commands = parser.add_subparsers(dest='command', required=True)
    table = commands.add_parser('status', help='counters, scores, learning rate and speed')
    table.add_argument('--json', action='store_true', help='print a list of objects')
    table.add_argument(
        '--verify', action='store_true', help='check every file against its checksums'
    )
    picture = commands.add_parser('plot', help='training and validation curves')
    picture.add_argument('-o', '--output', type=Path, default='curves.png', help='an image file')
    picture.add_argument(
        '--metrics', nargs='+', metavar='KEY', help='default: all validation metrics'
    )
    picture.add_argument('--x', default='iteration', metavar='UNIT', help='such as counts/hours')
    weights = commands.add_parser('export', help='the weights as a plain file')
    weights.add_argument('run', type=Path, metavar='RUN', help='a storage_dir')
    weights.add_argument('-o', '--output', type=Path, required=True, help='.safetensors or .pth')
    weights.add_argument(
        '--checkpoint', metavar='best|latest|average[:N]|FILE', help='default: best, or else latest'
    )
    weights.add_argument('--module', metavar='NAME', help='only this submodule, without its prefix')
    for command in (table, picture):
        command.add_argument('runs', nargs='+', type=Path, metavar='RUN', help='a storage_dir')
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if it printed any problem, and else 0."""
    options = _parser().parse_args(arguments)
    problems = _export(options) if options.command == 'export' else _look(options)
    for problem in problems:
        print(f'padertrainer: {printable(problem)}', file=sys.stderr)
    return int(bool(problems))


def _export(options: argparse.Namespace) -> list[str]:
    try:
        export.export(options.run, options.output, options.checkpoint, options.module)
    except (OSError, ValueError, RuntimeError, ImportError, pickle.UnpicklingError) as error:
        return [str(error).splitlines()[0]]
    return []


def _look(options: argparse.Namespace) -> list[str]:
    runs, problems = [], []
    for path in options.runs:
        try:
            runs.append(RunFolder(path, verify=getattr(options, 'verify', False)))
            problems += runs[-1].problems
        except (OSError, ValueError) as error:
            problems.append(str(error))
    if options.command == 'status':
        status.show(runs, options.json)
    elif runs:
        try:
            output = options.output if options.output.suffix else Path(f'{options.output}.png')
            plot.draw(runs, options.metrics, output, options.x)
            print(f'Wrote {output}')
        except (OSError, ValueError, ImportError) as error:
            problems.append(str(error))
    return problems
