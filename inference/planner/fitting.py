"""Bounded least squares, for a few positive parameters."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import least_squares

PRIOR_WEIGHT = 0.03  # a pull towards the starting values, which settles only what the measurements leave open


def fit(
    errors: Callable[[dict[str, float]], list[float]],
    start: dict[str, float],
    bounds: dict[str, tuple[float, float]],
    outlier_scale: float | None = None,
) -> dict[str, float]:
    """On the parameters' logarithms. Errors beyond `outlier_scale` count linearly, not squared."""
    lower, upper = np.maximum([bounds[name] for name in start], 1e-12).T
    initial = np.log(np.clip(list(start.values()), lower, upper))

    def parameters(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(start, np.exp(logs).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(parameters(logs)), PRIOR_WEIGHT * (logs - initial)])

    robust = {"loss": "soft_l1", "f_scale": outlier_scale} if outlier_scale else {}
    return parameters(least_squares(residuals, initial, bounds=np.log([lower, upper]), **robust).x)
