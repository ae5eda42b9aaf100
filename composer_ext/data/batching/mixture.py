"""Dynamic batch loading (Xia et al., arXiv 2310.06694): draw more from the domains that lag their reference."""

from collections.abc import Mapping, Sequence

import numpy as np

_SMOOTHING = 1e-4


def reweigh(
    weights: Mapping[str, float], losses: Mapping[str, float], reference: Mapping[str, float], eta: float
) -> dict[str, float]:
    # Rounded, so that the float noise between world sizes does not change which sample comes next.
    excess = np.array([max(round(losses[name] - reference[name], 3), 0) for name in weights])
    raised = np.array(list(weights.values())) * np.exp(eta * (excess - excess.max()))
    smoothed = (1 - _SMOOTHING) * raised / raised.sum() + _SMOOTHING / len(raised)
    return dict(zip(weights, smoothed.tolist(), strict=True))


def bounded(weights: Mapping[str, float], initial: Mapping[str, float], floor: float, cap: float) -> dict[str, float]:
    """Scale `weights` to a sum of 1, holding each between `floor` and `cap` times its initial share."""
    wanted = np.array(list(weights.values()))
    start = np.array([initial[name] for name in weights])
    # Bisect for the logarithm of the factor at which the clipped weights sum to 1.
    low, high = -40.0, 40.0
    for _ in range(100):
        middle = (low + high) / 2
        result = np.clip(wanted * np.exp(middle), floor * start, cap * start)
        if result.sum() < 1:
            low = middle
        else:
            high = middle
    return dict(zip(weights, (result / result.sum()).tolist(), strict=True))


def predict_loss(sizes: Sequence[int], losses: Sequence[float], size: int) -> float:
    """Fit `A / N**k + E` to a family's parameter counts and losses, and return its value at `size`."""
    from scipy.optimize import minimize_scalar

    def terms(counts: Sequence[int], k: float) -> np.ndarray:
        return np.stack([(np.array(counts) / min(sizes)) ** -k, np.ones(len(counts))], axis=1)

    def coefficients(k: float) -> np.ndarray:
        solution, *_ = np.linalg.lstsq(terms(sizes, k), np.array(losses))
        return solution

    def misfit(k: float) -> float:
        return float(np.square(terms(sizes, k) @ coefficients(k) - losses).sum())

    k = minimize_scalar(misfit, bounds=(1e-4, 2), method="bounded", options={"xatol": 1e-9}).x
    return float((terms([size], k) @ coefficients(k))[0])
