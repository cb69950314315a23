"""Independent jobs, spread by joblib over processes or over whatever backend is active."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import joblib

from triptych.errors import ModelError
from triptych.runtime import inner_work, progress


def _run[R](work: Callable[..., R], arguments: tuple[Any, ...]) -> R:
    with inner_work():
        return work(*arguments)


def run_jobs[R](
    label: str,
    work: Callable[..., R],
    jobs: Iterable[tuple[Any, ...]],
    count: int,
    n_jobs: int | None,
) -> list[R]:
    """`work(*job)` for each job, in order. Each job must carry its own seed."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or not n_jobs):
        raise ModelError(
            f"`n_jobs` must be a number of workers, or -1 for all cores; got {n_jobs!r}."
        )
    results = []
    with progress(label, count) as advance:
        parallel = joblib.Parallel(n_jobs, return_as="generator")
        for result in parallel(joblib.delayed(_run)(work, job) for job in jobs):
            results.append(result)
            advance(1)
    return results
