"""Maximum likelihood, MAP and the Bayesian posterior of one model, side by side."""

from importlib.metadata import version

from triptych.errors import (
    DataError,
    Finding,
    ModelError,
    NoEstimateError,
    StorageError,
    TriptychError,
    TriptychWarning,
)
from triptych.files.loading import load
from triptych.fitting import fit, fit_bayes, fit_map, fit_ml
from triptych.inference.comparing.evidence import Evidence
from triptych.models.conjugate.normals import NormalInverseGamma, NormalNormal
from triptych.models.conjugate.rates import GammaExponential, GammaPoisson
from triptych.models.conjugate.shares import BetaBinomial, DirichletMultinomial
from triptych.models.custom.model import Custom
from triptych.models.distributions.priors import Prior
from triptych.models.regression.model import Regression
from triptych.plots.learning import plot_learning_curve
from triptych.plots.paths import plot_path
from triptych.plots.updates import plot_updates
from triptych.plots.weights import plot_weights
from triptych.results.fits import Fit
from triptych.results.side_by_side import Triptych
from triptych.workflows.averaging import Average, average
from triptych.workflows.comparison import compare
from triptych.workflows.each import Segments, fit_each
from triptych.workflows.prior_checks import prior_predictive, regularisation_path
from triptych.workflows.validation import cross_validate, learning_curve

__version__ = version("triptych")

__all__ = [
    "Average",
    "BetaBinomial",
    "Custom",
    "DataError",
    "DirichletMultinomial",
    "Evidence",
    "Finding",
    "Fit",
    "GammaExponential",
    "GammaPoisson",
    "ModelError",
    "NoEstimateError",
    "NormalInverseGamma",
    "NormalNormal",
    "Prior",
    "Regression",
    "Segments",
    "StorageError",
    "Triptych",
    "TriptychError",
    "TriptychWarning",
    "average",
    "compare",
    "cross_validate",
    "fit",
    "fit_bayes",
    "fit_each",
    "fit_map",
    "fit_ml",
    "learning_curve",
    "load",
    "plot_learning_curve",
    "plot_path",
    "plot_updates",
    "plot_weights",
    "prior_predictive",
    "regularisation_path",
]
