"""Refusing the models that PyMC would accept, and then get wrong or fail on without a reason."""

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.multivariate import ICARRV
from pymc.distributions.simulator import SimulatorRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable

from triptych.errors import ModelError, choices
from triptych.models.custom.building import explained
from triptych.models.custom.built_model import BuiltModel
from triptych.models.custom.observables import observed_values, refuse_fractions
from triptych.models.declared import is_discrete, stable
from triptych.models.numerics.arrays import Tensor
from triptych.models.numerics.graphs import Program
from triptych.runtime import exclusive

_NO_DENSITY = (SimulatorRV, MinibatchRandomVariable, FlatRV, HalfFlatRV, ICARRV)


def check_model(built: BuiltModel) -> None:
    model, given = built.model, built.specification
    if not model.free_RVs:
        raise ModelError("The model has no free variable to estimate.")
    if not model.observed_RVs and "likelihood" not in given.potentials.values():
        raise ModelError("The model has no observed variable. Pass observed= to one.")
    continuous = [rv.name for rv in model.free_RVs if not is_discrete(rv)]
    for names, valid, what in (
        (given.integrate, continuous, "continuous free variable"),
        (given.potentials, [potential.name for potential in model.potentials], "Potential"),
        (given.outcome, [*map(str, built.data.columns)], "column in use"),
    ):
        for name in (name for name in names if name not in valid):
            raise ModelError(f"The model has no {what} named {name!r}. {choices(name, valid)}")
    refuse_fractions(model, built.data)
    for rv, value in zip(model.observed_RVs, observed_values(model), strict=True):
        if isinstance(rv.owner.op, _NO_DENSITY):
            raise ModelError(
                f"The density of {rv.name!r} is random or improper, as with Simulator, Minibatch, "
                "Flat and ICAR, so it is no likelihood. Observe a proper distribution in full."
            )
        shape = _density_shape(built, rv)
        if shape != np.shape(value)[: len(shape)]:
            raise ModelError(
                f"{rv.name!r} is observed with shape {np.shape(value)}, which its parameters "
                f"broadcast to {shape}, so each value would count many times. Give them the same "
                "shape: data[['y']] is a column, and data['y'] a vector."
            )


def _density_shape(built: BuiltModel, rv: Tensor) -> tuple[int, ...]:
    model, flat = built.model, built.flat
    remedy = "Check the shapes of its parameters, and that pm.logp works on its distribution."
    with exclusive(), explained(f"PyMC cannot compute the density of {rv.name!r}", remedy):
        [density] = model.logp([rv], sum=False)
        known, observed = density.type.shape, model.rvs_to_values[rv].type.shape
        # Without making what could be n × n values, or running what is plainly PyTensor's own.
        plain = type(rv.owner.op).__module__.startswith("pytensor.")
        if None not in known + observed and (plain or known != observed[: len(known)]):
            return tuple(known)
        function = Program([flat.vector], [stable(flat.of_vector(density))])
        try:
            return tuple(np.shape(function(flat.start)[0]))
        except np.linalg.LinAlgError:  # other starts may do better
            return ()
