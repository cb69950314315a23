"""The No-U-Turn sampler, by nutpie, in whitened coordinates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm

from triptych.errors import NoEstimateError
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.density import Density, gradient_with_kinks
from triptych.models.protocol.plans import Compound, Frame, Hamiltonian
from triptych.models.protocol.problem import Problem
from triptych.runtime import exclusive, progress, threads


def _start(size: int, seed: int) -> Array:
    stream = np.random.default_rng(seed)
    return stream.uniform(-2, 2, size) * stream.choice([1, 0.1], p=[0.7, 0.3])


def _stretched(root: Any, z: Any) -> Any:
    return z @ root.T if root.ndim == 2 else z * root


def _called_back(density: Density, frame: Frame) -> Any:
    """nutpie's model of z, by a call to Python for each gradient."""
    from nutpie.compiled_pyfunc import from_pyfunc

    (centre, root), size = frame, density.size

    def log_density(z: Array) -> tuple[float, Array]:
        with np.errstate(all="ignore"):
            [value], [slope] = gradient_with_kinks(density, (centre + _stretched(root, z))[None])
            return float(value), np.asarray(_stretched(root.T, slope))

    return from_pyfunc(
        size,
        lambda: log_density,
        lambda *_: lambda z: {"z": np.array(z)},
        [np.dtype(float)],
        [(size,)],
        ["z"],
        make_initial_point_fn=partial(_start, size),
    )


def _compiled(graph: Callable[[Tensor], Tensor], frames: Sequence[Frame]) -> list[Any]:
    """The same by Numba, which frees the chains to take a core each."""
    import nutpie

    (centre, root), size = frames[0], len(frames[0][0])
    with exclusive():
        with pm.Model(model=None) as model:
            moves = _stretched(pm.Data("root", root), pm.Flat("z", shape=size))
            pm.Potential("density", graph(pm.Data("centre", centre) + moves))
        compiled = replace(
            nutpie.compile_pymc_model(model), initial_point_func=partial(_start, size)
        )
    return [compiled.with_data(centre=centre, root=root) for centre, root in frames]


def _chains(
    model: Any, settings: dict[str, Any], patient: bool, advance: Callable[[int], object]
) -> dict[str, Array] | None:
    """z and the statistics, by chain and draw. None after a divergence, unless `patient`."""
    import nutpie  # it imports all of ArviZ's plotting, which the fast samplers need not wait for

    reports, shown = list[Any]([[]]), 0
    running = nutpie.sample(
        model,
        blocking=False,
        progress_bar=False,
        progress_callback=reports.append,
        save_warmup=False,
        **settings,
    )
    try:  # waited for here, since nutpie would answer Ctrl-C with a partial trace
        while True:
            try:
                trace = running.wait(timeout=0.1)
                break
            except TimeoutError:
                advance((done := sum(chain.finished_draws for chain in reports[-1])) - shown)
                shown = done
                if not patient and any(chain.divergences for chain in reports[-1]):
                    running.cancel()
                    return None
    except RuntimeError as error:
        raise NoEstimateError(f"NUTS could not run on this model: {error}") from error
    except BaseException:
        running.cancel()
        raise
    advance(settings["chains"] * (settings["draws"] + settings["tune"]) - shown)
    names = ("diverging", "energy", "n_steps", "step_size", "depth")
    found = {name: trace.sample_stats[name].to_numpy() for name in names}
    sound = patient or not found["diverging"].any()
    return found | {"z": trace.posterior["z"].to_numpy()} if sound else None


def by_nuts(problem: Problem, plan: Hamiltonian, sampling: Sampling, rng: Random) -> Sample:
    """Chains are shared among the frames. A divergence restarts all with smaller steps."""
    density, chains = plan.density, sampling.chains
    draws, round_ = sampling.length(plan.full_length, problem.layout.size), plan.shape == "round"
    frames = plan.frames[:chains] or [(density.start, density.units / 2)]
    if plan.graph is None:
        models, cores = [_called_back(density, frame) for frame in frames], 1
    else:
        models, cores = _compiled(plan.graph, frames), threads()
    settings: dict[str, Any] = {"draws": draws, "tune": 200 if round_ else 500, "cores": cores}
    # Past a few dozen coordinates, learning correlations takes longer than sampling despite them.
    settings["adaptation"] = "diag" if round_ or density.size > 50 else "low_rank"
    targets = (0.9, 0.97, 0.995) if plan.shape == "funnel" else (0.8, 0.95, 0.99)
    for target in targets:
        settings["target_accept"], found = target, []
        with progress("Sampling", chains * (draws + settings["tune"])) as advance:
            for i, (model, (centre, root)) in enumerate(zip(models, frames, strict=True)):
                settings |= {
                    "chains": len(range(i, chains, len(frames))),
                    "seed": int(rng.integers(2**62)),
                }
                if (own := _chains(model, settings, target == targets[-1], advance)) is None:
                    break
                points = centre + _stretched(root, own.pop("z"))
                found.append(own | {"theta": np.array([density.draw(x, rng) for x in points])})
            else:
                break
    recorded = {name: np.concatenate([own[name] for own in found]) for name in found[0]}
    return Sample.checked(problem, "nuts", recorded.pop("theta"), recorded, rng)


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
