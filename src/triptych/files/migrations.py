"""Earlier formats, brought up to today's in place."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from triptych.files.format_1_formulas import restate

_ARRAYS = {"reported": "estimate", "theta": "finite_estimate", "known": "has_sd"}


def name_fields(stored: dict[str, Any]) -> None:
    """Format 1 held findings and the sampler's settings by position, at every depth."""
    if "findings" in stored:
        stored["findings"] = [{"code": code, "message": text} for code, text in stored["findings"]]
    if "sampling" in stored:
        stored["sampling"] = dict(
            zip(("draws", "chains", "sampler"), stored["sampling"], strict=True)
        )
    for inner in (*stored.get("results", {}).values(), *dict(stored.get("members", ())).values()):
        name_fields(inner)


def from_format_1(
    stored: dict[str, Any], table: pd.DataFrame, home: str, groups: dict[str, xr.Dataset]
) -> None:
    """One model's description, table and arrays."""
    renamed, state = restate(stored, table), stored["state"]
    if (draws := groups.get(f"{home}/posterior")) is not None:
        groups[f"{home}/posterior"] = draws.rename({k: renamed[k] for k in draws if k in renamed})
    if stored["model"] == "Custom":
        state["theta"], state["values"] = state.pop("probe"), state.pop("witness")
    for method, result in stored["results"].items():
        if (old := groups.get(f"{home}/{method}")) is None:
            continue
        if method == "bayes":
            checks = old["checks"].to_numpy()
            arrays = dict(zip(("r_hat", "ess_bulk", "ess_tail", "mcse"), checks, strict=True))
            arrays["by_median"] = np.zeros(checks.shape[1], dtype=bool)
        else:
            arrays = {new: old[name].to_numpy() for name, new in _ARRAYS.items()}
            arrays |= {
                "covariance_root": old["root"].to_numpy(),
                "null_space": old["blind"].to_numpy().T,
            }
            values = result["values"]
            values["residual_df"] = values["df"]
            values["noise"] = (
                stored["parameters"][values["sigma"]] if values["sigma"] >= 0 else None
            )
        groups[f"{home}/{method}"] = xr.Dataset(
            {name: (("parameter", name + " axis")[: x.ndim], x) for name, x in arrays.items()}
        )


def from_format_2(stored: dict[str, Any]) -> None:
    """ML and MAP integrated groups out by Laplace, and had the effects' variances in the root."""
    estimates = [own for method, own in stored["results"].items() if method != "bayes"]
    for own in estimates:
        own["values"]["before_format_3"] = True
    grouped = any(
        key.startswith("| ") for key in stored["state"].get("coding", {}).get("levels", ())
    )
    if estimates and grouped and stored["arguments"]["family"] != "gaussian":
        stored["arguments"]["laplace"] = True
