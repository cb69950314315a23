"""Measure triptych beside its peers, and print Markdown tables of the ratios.

uv run --group peers python benchmarks/run.py [SUITE ...] [--match TEXT] [--limit SECONDS]
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from datasets import DISTRIBUTIONAL, FAMILIES, HARD, REGRESSIONS
from multilevel import HELD_OUT, TUNED
from own_models import OWN
from questions import QUESTIONS

PEERS = {"bambi": "Bambi", "pymc_diag": "PyMC"}
MILLION = "simulated logistic, 1,000,000 × 20"


def measure(*task):
    """A row of repeats for each of a task's figures, or a word for why there are none."""
    if options.alone and {"bambi", "pymc", "pymc_diag", "lme4", "glmm"} & set(task):
        return "skipped"
    command = [sys.executable, Path(__file__).with_name("tasks.py"), *task]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, reason = process.communicate(timeout=options.limit)[0], "not available"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            printed, reason = process.communicate()[0], f"over {options.limit:g} s"
    values = [line.split()[1:] for line in printed.splitlines() if line.startswith("measured")]
    return np.array(values, float).T if values else reason


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def middle(values):
    return values if isinstance(values, str) else number(np.median(values[0]))


def ratio(top, bottom, figure=0):
    """Of the medians, with the range that any repeats allow."""
    if isinstance(top, str) or isinstance(bottom, str):
        return "–"
    top, bottom = top[0], bottom[figure]
    reach = f" ({number(top.min() / bottom.max())}–{number(top.max() / bottom.min())})"
    return number(np.median(top) / np.median(bottom)) + reach * (len(top) + len(bottom) > 2)


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    line(*cells)
    line(*["---"] * len(cells))


def sampling(cases, *peers):
    """Against the faster of the peers."""
    heading("Smallest bulk ESS a second", "triptych", "Peer", "Ratio", "To its sampling", "Target")
    for name, case in cases.items():
        if options.match in name:
            ours, *theirs = (measure("ess_per_second", who, name) for who in ("triptych", *peers))
            peer = max(theirs, key=lambda x: 0 if isinstance(x, str) else np.median(x[0]))
            mine = middle(ours) + ", unconverged" * (not isinstance(ours, str) and 0 in ours[2])
            alone = ratio(ours, peer, 1).split()[0]
            line(name, mine, middle(peer), ratio(ours, peer), alone, case.target)


def timings(title, rows):
    heading(title, "triptych, s", "Against", "Its time, s", "Its time over ours", "Target")
    measured = {}
    for name, ours, peer, theirs, target in rows:
        if options.match in name:
            measured |= {task: measure(*task) for task in (ours, theirs) if task not in measured}
            line(
                name,
                middle(measured[ours]),
                peer,
                middle(measured[theirs]),
                ratio(measured[theirs], measured[ours]),
                target,
            )


def likelihood():
    rows = [
        (
            name,
            ("ml_seconds", "triptych_ml", name),
            "statsmodels",
            ("ml_seconds", "statsmodels", name),
            "",
        )
        for name, case in FAMILIES.items()
        if not case.options
    ]
    ours = ("ml_seconds", "triptych_ml", MILLION)
    rows += [
        (MILLION, ours, "statsmodels", ("ml_seconds", "statsmodels", MILLION), 2),
        (MILLION, ours, "scikit-learn", ("ml_seconds", "scikit_learn", MILLION), 1),
        (
            "InstEval, 73,421 rows, 4,100 groups",
            ("lecturers", "triptych"),
            "lme4",
            ("lecturers", "lme4"),
            2,
        ),
    ]
    rows += [
        (
            f"{family}, a million rows, 100,000 and 100 levels",
            ("panel", "triptych", family),
            "pyfixest",
            ("panel", "pyfixest", family),
            1,
        )
        for family in ("gaussian", "poisson")
    ]
    timings("`fit_ml`", rows)


def groups_likelihood():
    plain = ("gaussian", "bernoulli", "poisson")
    names = [name for name, case in HELD_OUT.items() if case.family in plain]
    rows = [
        (name, ("ml_seconds", "triptych_laplace", name), "glmm", ("ml_seconds", "glmm", name), "")
        for name in names
        if "offset" not in HELD_OUT[name].formula
    ]
    for name in ("obesity, 4,856 children", "symptoms, ordinal", "infections, Weibull"):
        exact, laplace = (("ml_seconds", who, name) for who in ("triptych_ml", "triptych_laplace"))
        rows.append((name, exact, "ours, `laplace=True`", laplace, 0.33))
    timings("`fit_ml`", rows)


def fresh():
    wells, rows = "wells, logistic, 2,990 × 5", []
    for name, peer, caches, target in [
        (wells, "bambi", "empty", 3),
        (wells, "bambi", "warm", 2),
        ("exams, slopes", "bambi", "empty", 3),
        ("obesity, 4,856 children", "bambi", "empty", 3),
        ("geyser, mixture, 5", "pymc_diag", "empty", 3),
    ]:
        ours, theirs = (("fresh_process", who, name, caches) for who in ("triptych", peer))
        rows.append((f"{name}; caches {caches}", ours, PEERS[peer], theirs, target))
    timings("A fresh process", rows)


def large():
    heading("Work", "Seconds", "GB", "Target")
    rows = [
        (f"three fits, {family}, {count:,} groups", ("many_groups", family, str(count)), target)
        for family in ("gaussian", "binomial")
        for count, target in [(25_000, ""), (100_000, "60 s, 4 GB")]
    ]
    rows += [
        (f"Bayes `predict`, {family}, a million rows", ("predict_million", family), "15 s")
        for family in ("bernoulli", "gaussian", "poisson")
    ]
    for name, task, target in rows:
        if options.match in name:
            found = measure(*task)
            line(name, middle(found), "–" if isinstance(found, str) else middle(found[1:]), target)


def workflows():
    def both(task, peer, *more):
        return (task, "triptych", *more), peer, (task, peer.split()[0].lower(), *more)

    rows = [
        ("10-fold `cross_validate`, three methods", *both("ten_folds", "PyMC (ten refits)"), 10),
        ("`fit_each`, one of 1,000 segments", *both("per_segment", "Bambi"), 20),
        ("`update`, 100,000 segments", *both("segment_update", "pandas `groupby`"), 0.5),
        ("`best`, 5,000 three-arm tests", *both("best_arm", "NumPy draws"), 5),
        (
            "lasso path",
            ("lasso", "gaussian", "path"),
            "five single fits",
            ("lasso", "gaussian", "five fits"),
            1,
        ),
        (
            "lasso path",
            ("lasso", "gaussian", "path"),
            "`lasso_path`",
            ("lasso", "gaussian", "lasso_path"),
            "",
        ),
        (
            "logistic lasso path",
            ("lasso", "bernoulli", "path"),
            "five single fits",
            ("lasso", "bernoulli", "five fits"),
            1,
        ),
        (
            "`fit_bayes` and `predict`, 100,000 rows",
            ("fit_and_predict", "100000", "seconds"),
            "a million rows",
            ("fit_and_predict", "1000000", "seconds"),
            "12 at most",
        ),
    ]
    timings("Work", rows)


def questions():
    """marginaleffects 0.6 needs Polars 1: add --with "polars<2" to `uv run`."""
    peers = {"ml": "marginaleffects", "bayes": "bambi"}
    timings(
        "Question",
        [
            (
                f"{name}, {method}, {rows:,} rows",
                ("question", "triptych", method, str(rows), str(place)),
                peer,
                ("question", peer, method, str(rows), str(place)),
                10,
            )
            for method, peer in peers.items()
            for rows in (1000, 100_000)
            for place, name in enumerate(QUESTIONS)
        ],
    )
    heading("Means of a million rows", "ML, s", "Bayes, s")
    for family in ("gaussian", "bernoulli", "poisson"):
        if options.match in family:
            line(family, *(middle(measure("means_of_a_million", family, m)) for m in peers))


def curves():
    """mgcv needs R. Against nutpie, the seconds are for each effective draw."""
    contests = [
        ("triptych", "mgcv", 500, 1),
        ("triptych", "mgcv", 100_000, 2),
        ("triptych", "gamfit", 100_000, 2),
        ("triptych_per_draw", "nutpie_per_draw", 500, 10),
    ]
    rows = [
        (
            f"{family}, {rows:,} rows, {peer}",
            ("smooths", ours, family, str(rows)),
            peer,
            ("smooths", peer, family, str(rows)),
            target,
        )
        for ours, peer, rows, target in contests
        for family in ("gaussian", "poisson", "bernoulli")
    ]
    timings("Two smooths", rows)
    heading("A series", "ML, s", "GB", "Bayes, s", "GB")
    for family in ("gaussian", "poisson"):
        for steps in (1000, 10_000, 100_000):
            if options.match in (name := f"series, {family}, {steps:,} steps"):
                found = (measure("long_series", family, str(steps), m) for m in ("ml", "bayes"))
                line(
                    name,
                    *(
                        middle(x)
                        for own in found
                        for x in (own, own if isinstance(own, str) else own[1:])
                    ),
                )


def footprints():
    heading("Work", "Measured", "Target")
    for name, task, unit, target in [
        (
            "`fit_bayes` and `predict`, a million rows",
            ("fit_and_predict", "1000000", "memory"),
            "GB",
            "2 GB",
        ),
        ("LOO, 200,000 rows", ("large_loo",), "GB", "2 GB"),
        ("`fit_ml`, InstEval", ("lecturers", "triptych", "memory"), "GB", "2 GB"),
        (
            "`fit_ml`, a million rows, 100,000 and 100 levels",
            ("panel", "triptych", "gaussian", "memory"),
            "GB",
            "2 GB",
        ),
        ("`fit` and `summary` of a coin", ("exact_fit",), "s", "milliseconds"),
    ]:
        if options.match in name:
            line(name, f"{middle(measure(*task))} {unit}", target)


SUITES = {
    "regressions": lambda: sampling(REGRESSIONS, "pymc"),
    "families": lambda: sampling(FAMILIES | DISTRIBUTIONAL, "pymc"),
    "hard": lambda: sampling(HARD, "pymc", "pymc_diag"),
    "custom": lambda: sampling(OWN, "pymc", "pymc_diag"),
    "tuned": lambda: sampling(TUNED, "bambi"),
    "held-out": lambda: sampling(HELD_OUT, "bambi"),
    "likelihood": likelihood,
    "groups-likelihood": groups_likelihood,
    "fresh": fresh,
    "large": large,
    "workflows": workflows,
    "questions": questions,
    "curves": curves,
    "footprints": footprints,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=[*SUITES], help="all by default")
    parser.add_argument("--match", default="", help="only the rows whose name holds this text")
    parser.add_argument("--limit", type=float, default=240, help="seconds for each process")
    parser.add_argument("--alone", action="store_true", help="skip the slow peers")
    options = parser.parse_args()
    for suite in options.suites or SUITES:
        SUITES[suite]()
