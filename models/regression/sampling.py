"""Which sampler suits a regression, and on what density."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from triptych import costs
from triptych.models.declared import DeclaredDensity
from triptych.models.protocol.density import Density
from triptych.models.protocol.plans import Frame, Hamiltonian, Independence, Target
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.declaration import Declaration
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.given_noise import ExactCoefficients, SigmaAlone, Standardised
from triptych.models.regression.groups.drawn import DrawnEffects
from triptych.models.regression.groups.effects import GroupEffects
from triptych.models.regression.groups.joint import JointDensity
from triptych.models.regression.prior import RegressionPrior
from triptych.models.regression.row_space import RowSpace
from triptych.models.regression.smooth_sampling import smooth_plan
from triptych.models.regression.smooths.penalty import first_penalty
from triptych.models.regression.structure import Structure


def _round(density: Density, frames: Sequence[Frame]) -> Hamiltonian:
    return Hamiltonian(density, None, "round", frames, density.cost < costs.CHEAP_DRAW)


def _standardised(density: Density, whole: Standardised, frames: Sequence[Frame]) -> Hamiltonian:
    """It is round already, and only distinct modes need starts of their own."""
    modes = (
        density.parameters(np.array([centre for centre, _ in frames])) if len(frames) > 1 else None
    )
    centres = () if modes is None else whole.locate(modes)
    return _round(whole, [(centre, whole.units / 20) for centre in centres])


def _with_effects(effects: GroupEffects, frames: Sequence[Frame]) -> Hamiltonian:
    joint = JointDensity(effects, *frames[0])
    return Hamiltonian(joint, None, "round", (), joint.cost < costs.CHEAP_DRAW, joint.lead)


def _with_curves(density: RegressionDensity) -> Independence:
    if not isinstance(effects := density.latent, GroupEffects):
        return smooth_plan(density, partial(Target, density), None)
    joint = partial(JointDensity, effects, root=np.eye(density.size))
    return smooth_plan(
        density,
        partial(DrawnEffects, effects),
        None if density.structure.is_normal_series else joint,
    )


def chain_plan(density: RegressionDensity) -> Independence:
    structure, prior = density.structure, density.prior
    if density.penalty is not None:
        return _with_curves(density)
    if isinstance(effects := density.latent, GroupEffects):
        if structure.is_normal_series:
            return Independence(
                DrawnEffects(effects), partial(Hamiltonian, density, None, "unknown")
            )
        return Independence(DrawnEffects(effects), partial(_with_effects, effects))
    lower, upper = structure.bounds
    if not (structure.is_least_squares and lower[-1] < upper[-1] and not density.curved.all()):
        seen = RowSpace.of(density) or density
        target = Target(seen, True)
        target.promising = seen is density  # with so few rows it is far from normal
        return Independence(target, partial(_round, seen))
    # Free coefficients and a free sigma make a funnel, which normal priors let us step around.
    assert prior is not None
    if all(getattr(own, "name", "Flat") in ("Normal", "Flat") for own in prior.priors[:-1]):
        alone = SigmaAlone(density)
        return Independence(ExactCoefficients(alone), partial(_standardised, alone, alone.whole))
    return Independence(
        Target(density, True), lambda frames: _standardised(density, Standardised(density), frames)
    )


def shrinkage_plan(structure: Structure, prior: RegressionPrior) -> Hamiltonian:
    """Long, since slopes cross slowly to the slab."""
    own_axis = np.zeros(len(structure.parameters), dtype=bool)
    own_axis[np.concatenate([term.places for term in structure.shrinkage])] = True
    own_axis[structure.penalised] = True
    frame = Coordinates(
        structure.parameters,
        structure.bounds,
        structure.least_squares,
        prior.joint,
        structure.count,
        own_axis,
        first_penalty(structure),
    )
    declaration = Declaration(structure, prior.for_sampling, frame)
    density = DeclaredDensity(declaration.model, declaration.outputs, declaration.free_values)
    in_step = density.batch() is not None
    return Hamiltonian(density, density.graph, "funnel", (), True, density.flat.leading, in_step)
