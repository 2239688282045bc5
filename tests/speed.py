"""A pytest plugin that makes the tests cheaper. No test depends on it."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from pathlib import Path

import pytest

_MADV_COLLAPSE = 25  # since Linux 6.1; older kernels refuse it
_has_forked = False  # in the present test


def pytest_configure():
    """A thread of gloo spins if it preempts the one that woke it. Batch threads never do that."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if sys.platform == 'linux':
        os.register_at_fork(before=_use_huge_pages)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope='module')
def small_heap():
    """Each collection would walk all the libraries that have been imported, for half a second."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup():
    global _has_forked
    _has_forked = False


def _use_huge_pages():
    """Huge pages halve the cost of a fork. Forks split some, so each test that forks joins them."""
    global _has_forked
    if _has_forked:
        return
    _has_forked = True
    madvise, regions = ctypes.CDLL(None).madvise, Path('/proc/self/maps').read_bytes()
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for start, end in re.findall(rb'(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$', regions):
        madvise(int(start, 16), int(end, 16) - int(start, 16), _MADV_COLLAPSE)
