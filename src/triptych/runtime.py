"""How numerical work shares the process: threads, BLAS, warning filters and the progress bar."""

import os
import threading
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

GLOBAL_STATE = threading.RLock()
"""Held by whoever touches warning filters or PyTensor's configuration, which threads share."""

_LIMITING_BLAS = threading.Lock()
_THREADED_WORK = 2e6  # array elements, below which starting threads costs more than it saves
_inner: ContextVar[bool] = ContextVar("inner", default=False)


@contextmanager
def exclusive() -> Iterator[None]:
    """Call PyMC or ArviZ alone and in silence: what matters comes back as findings.

    Without a C++ compiler, PyTensor folds constants in Python instead of building a module each.
    """
    flags = pytensor.config.change_flags(cxx="", floatX="float64")
    with GLOBAL_STATE, warnings.catch_warnings(), flags:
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


def in_threads[T, R](work: Callable[[T], R], items: Sequence[T], elements: float) -> Iterator[R]:
    """`map`, over the cores when `elements` of array work repay it. Results keep their order."""
    if elements < _THREADED_WORK or len(items) < 2 or _inner.get():
        yield from map(work, items)
        return

    def job(item: T) -> R:
        with inner_work():
            return work(item)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar, which shows only once the work has taken a while."""
    if _inner.get():
        yield lambda steps: None
        return
    layout = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"
    with tqdm(
        desc=label, total=total, delay=1.5, leave=False, miniters=0, bar_format=layout
    ) as bar:
        yield bar.update
