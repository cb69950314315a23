"""What writing and reading a saved fit share. See docs/saving.md."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import xarray as xr

from triptych.models.conjugate.normals import NormalInverseGamma, NormalNormal
from triptych.models.conjugate.rates import GammaExponential, GammaPoisson
from triptych.models.conjugate.shares import BetaBinomial, DirichletMultinomial
from triptych.models.custom.model import Custom
from triptych.models.regression.model import Regression

FORMAT = 3

type Datasets = dict[str, xr.Dataset]

_PAIRS = (
    BetaBinomial,
    DirichletMultinomial,
    GammaPoisson,
    GammaExponential,
    NormalNormal,
    NormalInverseGamma,
)
STORED_CHECKS = ("r_hat", "ess_bulk", "ess_tail", "mcse")
MODELS: dict[str, Any] = {kind.__name__: kind for kind in (Regression, Custom, *_PAIRS)}


def checksum(description: str, groups: Datasets) -> str:
    digest = hashlib.sha256(description.encode())
    for path in sorted(groups):
        for name in sorted(map(str, groups[path].data_vars)):
            digest.update(
                np.ascontiguousarray(groups[path][name].to_numpy()).data.cast("B")
                if groups[path][name].size
                else b""
            )
    return digest.hexdigest()
