"""How numerical work shares the process: threads, BLAS, warning filters and the progress bar."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import pytensor
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

_LIMITING_BLAS = threading.Lock()
_THREADED_WORK = 2e6  # array elements, below which starting threads costs more than it saves
_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 1.5, 30
_PROCESS = threading.Lock()
_turn: ContextVar[threading.Lock] = ContextVar("turn")
_inner: ContextVar[bool] = ContextVar("inner", default=False)


@contextmanager
def taking_turns() -> Iterator[None]:
    """Hold the lock on what threads share: warning filters and PyTensor's configuration.

    Anything may run under it but a wait for a thread that `in_threads` did not start. The holder
    lends it to its own nested calls and `in_threads` workers, which take turns on a lock within.
    """
    with _turn.get(_PROCESS):
        token = _turn.set(threading.Lock())
        try:
            yield
        finally:
            _turn.reset(token)


@contextmanager
def exclusive() -> Iterator[None]:
    """Call PyMC or ArviZ alone and in silence: what matters comes back as findings.

    Without a C++ compiler, PyTensor folds constants in Python instead of building a module each.
    """
    flags = pytensor.config.change_flags(cxx="", floatX="float64")
    with taking_turns(), warnings.catch_warnings(), flags:
        warnings.simplefilter("ignore")
        yield


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, and only the thread that set it can lift it."""
    with ExitStack() as held:
        if _LIMITING_BLAS.acquire(blocking=False):
            held.callback(_LIMITING_BLAS.release)
            held.enter_context(_blas().limit(limits=1))
        yield


@contextmanager
def numerics() -> Iterator[None]:
    """The setting of every public computation.

    Overflow is an answer here (a density of zero), not a fault. BLAS runs on one thread: our
    matrices are cache-sized, NumPy's and SciPy's thread pools would fight over the cores, and
    sums must not depend on how many workers there are.
    """
    with np.errstate(all="ignore"), _one_blas_thread():
        yield


@contextmanager
def inner_work() -> Iterator[None]:
    """Mark one of many parallel jobs, which starts neither threads nor a progress bar."""
    token = _inner.set(True)
    try:
        with numerics():
            yield
    finally:
        _inner.reset(token)


def slices(length: int, step: float) -> list[slice]:
    """Consecutive slices of about `step` items that cover `length`."""
    size = max(1, int(step))
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def threads() -> int:
    """How many a job may start."""
    return 1 if _inner.get() else min(os.cpu_count() or 1, 8)


def in_threads[T, R](work: Callable[[T], R], items: Sequence[T], elements: float) -> Iterator[R]:
    """`map`, over the cores when `elements` of array work repay it. Results keep their order."""
    if elements < _THREADED_WORK or len(items) < 2 or _inner.get():
        yield from map(work, items)
        return

    turn = _turn.get(_PROCESS)

    def job(item: T) -> R:
        _turn.set(turn)
        with inner_work():
            return work(item)

    pool = ThreadPoolExecutor(threads())
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _progress_lines(label: str, total: int) -> Callable[[int], object]:
    """For a log: a line once the work has taken a while, and at most one for each later quarter."""
    due, done, quarter = time.monotonic() + _QUIET_SECONDS, 0, -1

    def advance(steps: int) -> None:
        nonlocal due, done, quarter
        done += steps
        if done < total and 4 * done // total > quarter and time.monotonic() > due:
            due, quarter = time.monotonic() + _SECONDS_BETWEEN_LINES, 4 * done // total
            print(f"{label} {done / total:.0%}", file=sys.stderr, flush=True)

    return advance


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar, which shows only once the work has taken a while."""
    if _inner.get() or os.environ.get("TQDM_DISABLE") or sys.stderr is None:
        yield lambda steps: None
    elif sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        layout = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"
        with tqdm(
            desc=label,
            total=total,
            delay=_QUIET_SECONDS,
            leave=False,
            miniters=0,
            bar_format=layout,
        ) as bar:
            yield bar.update
    else:
        yield _progress_lines(label, total)
