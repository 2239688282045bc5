"""A stand-in for the `python` program that has already imported torch, which takes seconds.

A server imports torch, and nothing of ours, and forks for each command. The fork gets the command's
streams, folder and environment, and ends as any interpreter does: with exit handlers, a traceback
or a signal. All forks share one hash seed and what torch has read from the environment at import.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading

FORWARDED = ('SIGTERM', 'SIGINT', 'SIGHUP', 'SIGUSR1')


def executable():
    """Return a program that takes `[-u] script`, `-m module` or `-c code`, and their arguments."""
    import torch

    # A GPU, real or simulated, is looked for at import.
    if sys.platform != 'linux' or torch.version.cuda or os.environ.get('SIMULATED_GPUS'):
        return sys.executable
    return _start_server()


@functools.cache
def _start_server():
    folder = tempfile.mkdtemp(prefix='warm-')
    address, program = f'{folder}/socket', f'{folder}/python'
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, __file__, 'serve', str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={key: value for key, value in os.environ.items() if key != 'PYTHONPATH'},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate, b'end')
    client = shlex.join([sys.executable, '-I', '-S', __file__, 'ask', address])
    with open(program, 'w') as file:
        file.write(f'#!/bin/sh\nexec {client} "$@"\n')
    os.chmod(program, 0o700)
    return program


def _ask(address, *arguments):
    """Have the server run the command, pass signals on to it, and end as it does."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b'.'], [0, 1, 2])
    connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b'\n')
    answers = connection.makefile()
    pid = int(answers.readline())
    for name in FORWARDED:
        signal.signal(getattr(signal, name), lambda number, _: _signal_group(pid, number))
    status = int(answers.readline())
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _signal_group(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, number)


def _serve(descriptor):
    """Return a request, in the fork that is to run it. The server ends with its standard input."""
    del sys.path[0]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    import torch._dynamo  # noqa: F401 (every optimizer imports it)

    gc.collect()
    gc.freeze()
    with socket.socket(fileno=int(descriptor)) as listener:
        while True:
            ready = select.select([listener, sys.stdin], [], [])[0]
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if sys.stdin in ready:
                shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)
                os._exit(0)
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    return _supervise(connection)


def _supervise(connection):
    """Return the request in one more fork. Report its status, or kill it if the client is gone."""

    def kill_without_client():
        with contextlib.suppress(OSError):
            connection.recv(1)
        _signal_group(pid, signal.SIGKILL)

    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as file:
        request = json.loads(file.readline())
    pid = os.fork()
    os.setpgid(pid, 0)  # in both, as either may be the first to need it
    for number, stream in enumerate(streams):
        if pid == 0:
            os.dup2(stream, number)
        os.close(stream)
    if pid == 0:
        return request
    threading.Thread(target=kill_without_client, daemon=True).start()
    with contextlib.suppress(OSError):
        connection.sendall(b'%d\n' % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(b'%d\n' % status)
    os._exit(0)


def _run(arguments, folder, environment):
    import numpy as np
    import torch

    np.random.seed(), torch.default_generator.seed()  # Python's own is seeded anew by the fork
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == '-u':
        sys.stdout.reconfigure(line_buffering=True)
        del arguments[0]
    paths = [path for path in environment.get('PYTHONPATH', '').split(os.pathsep) if path]
    if arguments[0] == '-c':
        sys.argv, sys.path[:0] = ['-c', *arguments[2:]], ['', *paths]
        main = sys.modules['__main__'] = type(sys)('__main__')
        exec(arguments[1], vars(main))
    elif arguments[0] == '-m':
        sys.argv, sys.path[:0] = arguments[1:], [folder, *paths]
        runpy.run_module(arguments[1], run_name='__main__', alter_sys=True)
    else:
        path = os.path.abspath(arguments[0])
        sys.argv, sys.path[:0] = arguments, [os.path.dirname(path), *paths]
        runpy.run_path(path, run_name='__main__')


if __name__ == '__main__':
    if sys.argv[1] == 'ask':
        _ask(*sys.argv[2:])
    else:
        _run(*_serve(sys.argv[2]))
