"""Models whose joint mode means nothing, chiefly where priors depend on other free variables."""

import numpy as np
from pymc.distributions.discrete import DiscreteUniformRV
from pytensor.tensor.random.basic import ParetoRV, UniformRV

from triptych.errors import NoEstimateError, listing
from triptych.models.custom.built_model import BuiltModel
from triptych.models.custom.density import CustomDensity
from triptych.models.declared import is_discrete
from triptych.models.numerics.arrays import Tensor
from triptych.models.numerics.graphs import depends_on
from triptych.models.protocol.density import Density, Method

_SUPPORT_FROM = {UniformRV: 0, DiscreteUniformRV: 0, ParetoRV: 1}  # the first bound's place


def _children(built: BuiltModel, parent: Tensor) -> list[Tensor]:
    return [rv for rv in built.model.free_RVs if rv is not parent and depends_on(rv, [parent])]


def _non_centred(built: BuiltModel) -> list[tuple[Tensor, Tensor]]:
    """The pairs (scale, z) that the likelihood sees only as their product."""
    model = built.model
    continuous = [rv for rv in model.free_RVs if not is_discrete(rv)]
    scales = [
        rv
        for rv in continuous
        if type(model.rvs_to_transforms[rv]).__name__
        in ("LogTransform", "CholeskyCovPacked", "Interval")
    ]
    arrays = [rv for rv in continuous if rv not in scales and np.prod(built.shapes[rv]) > 1]
    if not (scales and arrays and model.observed_RVs):
        return []
    density = CustomDensity(built, model.observed_RVs)
    [base] = density.at(built.reference_theta[:1])

    def change(*changes: tuple[Tensor, float]) -> float:
        changed = built.reference_theta[:1].copy()
        for rv, factor in changes:
            changed[:, built.layout.spans[rv.name]] *= factor
        return float(density.at(changed)[0] - base)

    return [
        (scale, z)
        for scale in scales
        for z in arrays
        if abs(change((scale, 0.5), (z, 2))) < 1e-6 * abs(change((z, 2)))
    ]


def centred(built: BuiltModel) -> list[Tensor]:
    """The arrays whose priors depend on other free variables."""
    free = built.model.free_RVs
    return [rv for parent in free for rv in _children(built, parent) if built.shapes[rv]]


def population(built: BuiltModel) -> list[Tensor]:
    """The variables whose elements are draws from a population, as group effects are."""
    standard = (z for _, z in _non_centred(built))
    return list(dict.fromkeys([*built.integrated, *centred(built), *standard]))


def check_mode(built: BuiltModel, method: Method, density: Density) -> None:
    """Raise `NoEstimateError` if the method's answer would be an artefact."""
    model, integrated = built.model, built.specification.integrate

    def refuse(cause: str, latent: list[Tensor]) -> None:
        names = [*integrated, *(rv.name for rv in latent)]
        raise NoEstimateError(f"{cause} Use Bayes, or tp.Custom(build, integrate={names}).")

    for rv in model.observed_RVs:
        if _support_moves(built, rv, density):
            raise NoEstimateError(
                f"The support of {rv.name!r} depends on a parameter, so the mode lies on a cliff "
                "at the data's edge. Use Bayes, or give that parameter a prior bounded there."
            )
    for scale, z in _non_centred(built):
        if z.name not in integrated:
            refuse(
                f"The data see only the product of {scale.name!r} and {z.name!r}, so a joint mode "
                "would be decided by how the model is written, not by the data.",
                [z],
            )
    for parent in model.free_RVs:
        children = [rv for rv in _children(built, parent) if rv.name not in integrated]
        if not children or parent.name in integrated:
            continue
        named = listing(rv.name for rv in children)
        if method == "ml":
            graphs = [*model.observed_RVs, *built.potentials("likelihood")]
            kept = [rv for rv in model.free_RVs if rv.name not in integrated and rv is not parent]
            if not any(depends_on(graph, [parent], blockers=kept) for graph in graphs):
                refuse(
                    f"{parent.name!r} shapes only the prior of {named}, "
                    "so the likelihood alone cannot estimate it.",
                    children,
                )
        elif _unbounded(built, parent, density):
            refuse(
                f"The joint density is infinite where {parent.name!r} is zero and {named} sit at "
                "their prior's centre, so its mode says nothing of the data.",
                children,
            )


def _support_moves(built: BuiltModel, rv: Tensor, density: Density) -> bool:
    """Whether the parameters can move a bound at which the density jumps past the data."""
    op, first = rv.owner.op, _SUPPORT_FROM.get(type(rv.owner.op))
    bounds = [] if first is None else op.dist_params(rv.owner)[first:]
    if not any(depends_on(bound, built.model.free_RVs) for bound in bounds):
        return False
    steps = np.diag(10 + 10 * np.abs(density.start) * ~density.curved)
    return bool(np.isneginf(density.value(density.start + np.vstack([steps, -steps]))).any())


def _unbounded(built: BuiltModel, parent: Tensor, density: Density) -> bool:
    """Whether the density keeps rising as the parent shrinks, its children at their centre."""
    if built.model.rvs_to_transforms[parent] is None:
        return False
    [theta] = built.to_theta(built.flat.start[None])
    points = np.repeat(theta, 2, axis=0)
    points[:, built.layout.spans[parent.name]] *= np.array([[1e-10], [1e-20]])
    near, nearer = density.value(density.locate(points))
    return bool(nearer > near + 1)
