"""The No-U-Turn sampler, by nutpie, in whitened coordinates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm

from triptych.errors import NoEstimateError
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density, gradient_with_kinks
from triptych.models.protocol.plans import Compound, Frame, Gradient, Nuts
from triptych.models.protocol.problem import Problem
from triptych.runtime import exclusive, progress


def _chain(
    gradient: Gradient,
    frame: Frame,
    settings: dict[str, Any],
    rng: Random,
    advance: Callable[[int], object],
) -> tuple[Array, dict[str, Array]]:
    import nutpie  # it imports all of ArviZ's plotting, which the fast sampler need not wait for
    from nutpie.compiled_pyfunc import from_pyfunc

    centre, root = frame
    stretch = np.matmul if root.ndim == 2 else np.multiply

    def log_density(z: Array) -> tuple[float, Array]:
        with np.errstate(all="ignore"):
            value, slope = gradient(centre + stretch(root, z))
            return float(value), np.asarray(stretch(slope, root))

    def start(seed: int) -> Array:
        stream = np.random.default_rng(seed)
        return stream.uniform(-2, 2, len(centre)) * stream.choice([1, 0.1], p=[0.7, 0.3])

    model = from_pyfunc(
        len(centre),
        lambda: log_density,
        lambda *_: lambda z: {"z": np.array(z)},
        [np.dtype(float)],
        [(len(centre),)],
        ["z"],
        make_initial_point_fn=start,
    )
    done, shown = [0], 0
    running = nutpie.sample(
        model,
        chains=1,
        cores=1,
        seed=int(rng.integers(2**62)),
        blocking=False,
        progress_bar=False,
        progress_callback=lambda chains: done.append(chains[0].finished_draws),
        save_warmup=False,
        **settings,
    )
    try:  # waited for here, since nutpie would answer Ctrl-C with a partial trace
        while True:
            try:
                trace = running.wait(timeout=0.1)
                break
            except TimeoutError:
                advance(done[-1] - shown)
                shown = done[-1]
    except RuntimeError as error:
        raise NoEstimateError(f"NUTS could not run on this model: {error}") from error
    except BaseException:
        running.cancel()
        raise
    advance(settings["draws"] + settings["tune"] - shown)
    z, recorded = trace.posterior["z"].to_numpy()[0], trace.sample_stats
    names = ("diverging", "energy", "n_steps", "step_size", "depth")
    points = centre + (z @ root.T if root.ndim == 2 else z * root)
    return points, {name: recorded[name].to_numpy()[0] for name in names}


def _gradient_at(density: Density, point: Array) -> tuple[float, Array]:
    values, gradients = gradient_with_kinks(density, point[None])
    return values[0], gradients[0]


def by_nuts(problem: Problem, plan: Nuts, sampling: Sampling, rng: Random) -> Sample:
    """Chains take the frames in turn. A divergence restarts all with smaller steps."""
    density, chains, draws = (
        plan.density,
        sampling.chains,
        sampling.length(plan.full_length, problem.layout.size),
    )
    gradient = plan.gradient() if plan.gradient else partial(_gradient_at, density)
    frames, round_ = plan.frames or [(density.start, density.units / 2)], plan.shape == "round"
    settings: dict[str, Any] = {"draws": draws, "tune": 200 if round_ else 500}
    # Past a few dozen coordinates, learning correlations takes longer than sampling despite them.
    settings["adaptation"] = "diag" if round_ or density.size > 50 else "low_rank"
    targets = (0.9, 0.97, 0.995) if plan.shape == "funnel" else (0.8, 0.95, 0.99)
    for target in targets:
        settings["target_accept"], found = target, []
        with progress("Sampling", chains * (draws + settings["tune"])) as advance:
            for chain, stream in enumerate(rng.spawn(chains)):
                found.append(
                    _chain(gradient, frames[chain % len(frames)], settings, stream, advance)
                )
                if found[-1][1]["diverging"].any() and target != targets[-1]:
                    break
            else:
                break
    theta = np.array([density.parameters(points) for points, _ in found])
    recorded = {name: np.array([stats[name] for _, stats in found]) for name in found[0][1]}
    return Sample.checked(problem, "nuts", theta, recorded, rng)


def by_compound_steps(problem: Problem, plan: Compound, sampling: Sampling, rng: Random) -> Sample:
    model, chains, draws = plan.model, sampling.chains, sampling.length(False, problem.layout.size)
    with exclusive(), progress("Sampling", chains * (draws + 1000)) as advance:
        trace = pm.sample(
            draws,
            tune=1000,
            chains=chains,
            cores=1,
            model=model,
            nuts_sampler="pymc",
            random_seed=rng,
            quiet=True,
            compute_convergence_checks=False,
            return_inferencedata=False,
            callback=lambda **_: advance(1),
        )
    if trace.nchains < chains or len(trace) < draws:  # PyMC's answer to Ctrl-C
        raise KeyboardInterrupt
    values = [trace.get_values(v.name).reshape(chains * draws, -1) for v in model.value_vars]
    diverging = np.zeros((chains, draws), dtype=bool)
    if "diverging" in trace.stat_names:
        diverging = trace.get_sampler_stats("diverging").reshape(chains, draws, -1).any(axis=2)
    theta = plan.density.parameters(np.hstack(values).astype(float)).reshape(chains, draws, -1)
    return Sample.checked(problem, "compound", theta, {"diverging": diverging}, rng)
