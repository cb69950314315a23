"""Threads, Ctrl-C, the progress bar and a Dask cluster."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from shared import line
from threadpoolctl import threadpool_info

import triptych as tp
from triptych import runtime


def test_fits_in_threads_do_not_disturb_each_other():
    jobs = [
        (
            tp.Regression(formula, family),
            line(80, seed).assign(y=lambda d: d["y"].abs().round() + 1),
        )
        for seed, (formula, family) in enumerate(
            [
                ("y ~ x", "gaussian"),
                ("y ~ x + g", "poisson"),
                ("y ~ (1 | g)", "gaussian"),
                ("y ~ z", "gamma"),
            ]
            * 2
        )
    ]

    def work(job):
        fits = tp.fit(*job, seed=1, draws=300)
        return fits.summary(), fits.predict(job[1])

    work(jobs[0])
    filters, threads = list(warnings.filters), [pool["num_threads"] for pool in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, jobs))
    assert (warnings.filters, [pool["num_threads"] for pool in threadpool_info()]) == (
        filters,
        threads,
    )
    for mine, alone in zip(together, map(work, jobs), strict=True):
        assert mine[0].equals(alone[0])
        assert mine[1].equals(alone[1])


LONG_FIT = """
import numpy as np, pandas as pd, triptych as tp
data = pd.DataFrame({"x": np.random.default_rng(0).normal(size=50_000), "y": [0, 1] * 25_000})
model = tp.Regression("y ~ x", "bernoulli")
try:
    tp.fit_bayes(model, data, draws=1_000_000, sampler="%s")
except KeyboardInterrupt:
    fit = tp.fit_bayes(model, data[:200], seed=1, draws=50, sampler="nuts")
    print("interrupted, then", fit.sampler)
"""


@pytest.mark.parametrize("sampler", ["independence", "nuts"])
def test_a_long_fit_shows_progress_and_yields_to_ctrl_c(sampler):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TQDM")}
    command = [
        sys.executable,
        "-c",
        "import signal; signal.signal(2, signal.default_int_handler)"
        + LONG_FIT.replace("%s", sampler),
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        watchdog, shown = threading.Timer(120, process.kill), b""
        watchdog.start()
        while b"Sampling" not in shown and (more := process.stderr.read1()):
            shown += more
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[0]
        watchdog.cancel()
    assert printed == b"interrupted, then nuts\n"


def test_importing_waits_for_no_plotting_library():
    code = (
        "import sys, triptych; print({'matplotlib', 'nutpie', 'numba', 'dask'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "set()\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("job", ["fit_each", "cross_validate", "conjugate"])
def test_a_cluster_that_loses_a_worker_gives_the_serial_results(job, tmp_path):
    data = line(1200).assign(g=np.arange(1200) % 24)
    flag = tmp_path / "killed"

    def die_once():
        try:
            flag.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    class Fragile(tp.Regression):
        """Kills the worker that meets row 11 in a small table, or lacks it in a large one."""

        def bind(self, rows, state=None):
            if (11 in rows.index) == (len(rows) < 100) and os.getpid() != home:
                die_once()
            return tp.Regression(self.formula).bind(rows, state)

    def partition(rows):
        if 700 in rows.index and os.getpid() != home:
            die_once()
        return rows

    home = os.getpid()
    run = {
        "fit_each": lambda **o: tp.fit_each(Fragile("y ~ x"), data, by="g", seed=1, **o).table,
        "cross_validate": lambda **o: tp.cross_validate(Fragile("y ~ x"), data, seed=1, **o),
        "conjugate": lambda **o: tp.fit(
            tp.NormalInverseGamma(0, 1, 1, 1, "y", by="g"),
            dd.from_pandas(data, npartitions=9).map_partitions(partition) if o else data,
        ).summary(),
    }[job]
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        LocalCluster(**options) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        spread = run(n_jobs=-1)
    assert flag.exists()
    pd.testing.assert_frame_equal(spread, run(), rtol=1e-10)


FIRST_FIT = """
import numpy as np, pandas as pd, triptych as tp
rng = np.random.default_rng(0)
data = pd.DataFrame(rng.normal(size=(100_000, 25))).add_prefix("x")
data = data.assign(y=1 * (rng.random(len(data)) < 0.3))
print(tp.%s.summary().shape[0])
"""


@pytest.mark.parametrize(
    ("call", "parameters"),
    [
        ("fit_ml(tp.Regression('y ~ .', 'bernoulli'), data)", 26),
        ("fit_map(tp.Regression('y ~ .', 'poisson'), data)", 26),
        pytest.param(
            "fit(tp.Regression('y ~ .', 'bernoulli'), data, draws=100)", 26, marks=pytest.mark.slow
        ),
        pytest.param(
            "fit_ml(tp.Regression('y ~ x0 + (1 | g)', 'poisson'), "
            "data.assign(g=data.x1 * 9 // 1, y=data.y + (data.x1 > 0)))",
            3,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_first_fit_of_a_process_may_be_large(call, parameters):
    command = [sys.executable, "-c", FIRST_FIT % call]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=True)
    assert int(done.stdout) == parameters


def test_workers_started_under_the_lock_take_it_in_turns():
    inside, most = [], []

    def work(item):
        with runtime.exclusive():
            inside.append(item)
            time.sleep(0.002)
            most.append(len(inside))
            return inside.pop()

    with runtime.exclusive():
        assert list(runtime.in_threads(work, range(20), 1e9)) == list(range(20))
    assert max(most) == 1


def test_a_log_gets_a_line_for_each_quarter_at_most(monkeypatch, capsys):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(runtime, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(runtime, "_SECONDS_BETWEEN_LINES", -1)
    with runtime.progress("Sampling", 1000) as advance:
        for _ in range(1000):
            advance(1)
    assert capsys.readouterr().err.splitlines() == [f"Sampling {p}%" for p in (0, 25, 50, 75)]
