"""Which sampler suits a regression, and on what density."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from triptych import costs
from triptych.models.declared import DeclaredDensity
from triptych.models.protocol.density import Density
from triptych.models.protocol.plans import Frame, Independence, Nuts, Target
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.declaration import Declaration
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.given_noise import ExactCoefficients, SigmaAlone, Standardised
from triptych.models.regression.groups.drawn import DrawnEffects
from triptych.models.regression.groups.effects import GroupEffects
from triptych.models.regression.groups.joint import JointDensity
from triptych.models.regression.prior import RegressionPrior
from triptych.models.regression.structure import Structure


def _nuts(density: Density, frames: Sequence[Frame]) -> Nuts:
    return Nuts(density, None, "round", frames, density.cost < costs.CHEAP_DRAW)


def _standardised(density: Density, whole: Standardised, frames: Sequence[Frame]) -> Nuts:
    """It is round already, and only distinct modes need starts of their own."""
    modes = (
        density.parameters(np.array([centre for centre, _ in frames])) if len(frames) > 1 else None
    )
    centres = () if modes is None else whole.locate(modes)
    return _nuts(whole, [(centre, whole.units / 20) for centre in centres])


def _with_effects(effects: GroupEffects, frames: Sequence[Frame]) -> Nuts:
    joint = JointDensity(effects, *frames[0])
    return Nuts(joint, lambda: joint.at, "round")


def chain_plan(density: RegressionDensity) -> Independence:
    structure, prior = density.structure, density.prior
    if isinstance(effects := density.latent, GroupEffects):
        return Independence(DrawnEffects(effects), partial(_with_effects, effects))
    lower, upper = structure.bounds
    if not (structure.is_least_squares and lower[-1] < upper[-1] and not density.curved.all()):
        return Independence(Target(density, True), partial(_nuts, density))
    # Free coefficients and a free sigma make a funnel, which normal priors let us step around.
    assert prior is not None
    if all(getattr(own, "name", "Flat") in ("Normal", "Flat") for own in prior.priors[:-1]):
        alone = SigmaAlone(density)
        return Independence(ExactCoefficients(alone), partial(_standardised, alone, alone.whole))
    return Independence(
        Target(density, True), lambda frames: _standardised(density, Standardised(density), frames)
    )


def shrinkage_plan(structure: Structure, prior: RegressionPrior) -> Nuts:
    """Compiled, since it takes many steps, and long, since slopes cross slowly to the slab."""
    own_axis = np.zeros(len(structure.parameters), dtype=bool)
    own_axis[np.concatenate([term.places for term in structure.shrinkage])] = True
    frame = Coordinates(
        structure.parameters,
        structure.bounds,
        structure.least_squares,
        prior.joint,
        structure.count,
        own_axis,
    )
    declaration = Declaration(structure, prior.for_sampling, frame)
    density = DeclaredDensity(declaration.model, declaration.outputs, declaration.free_values)
    return Nuts(density, density.compiled_gradient, "funnel", full_length=True)
