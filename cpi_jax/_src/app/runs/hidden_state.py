"""Whether an observation seems to hide the state. It only shapes advice."""

import numpy as np

from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.world.mdp import Sample

LAGS, FEATURES, WIDEST, FEWEST_STEPS = 8, 64, 32, 200
EXPLAINED, LEAST_ERROR = 0.5, 1e-3  # Shares: of the error without the past, and of the variance.


def hides_state(samples: list[Sample], layout: Layout) -> bool:
    """Whether earlier steps predict a reward or the next observation far better than the last."""
    rows = [row for sample in samples if len(sample.views) > 1 for row in _rows(sample, layout)]
    if len(rows) < FEWEST_STEPS or len(rows[0][0]) > WIDEST:
        return False
    inputs, actions, past, targets = (_standardised(np.array(x)) for x in zip(*rows, strict=True))
    now = np.column_stack([inputs, actions, np.ones(len(rows))])
    mixing = np.random.default_rng(0).normal(size=(now.shape[1], FEATURES))
    present = np.column_stack([now, np.maximum(now @ mixing, 0)])
    whole = np.column_stack([present, past, past * actions[:, :1]])
    for target in targets.T:
        known = np.isfinite(target)
        without, with_past = (_error(x[known], target[known]) for x in (present, whole))
        if without > LEAST_ERROR and with_past < EXPLAINED * without:
            return True
    return False


def _rows(sample: Sample, layout: Layout) -> list[tuple[np.ndarray, ...]]:
    inputs = np.array([layout.inputs(observation) for observation, _ in sample.views])
    changes = np.diff(inputs, axis=0, append=np.full_like(inputs[:1], np.nan))
    earlier = np.vstack([np.zeros((LAGS, inputs.shape[1])), changes])
    past = (earlier[step : step + LAGS].ravel() for step in range(len(inputs)))
    targets = np.column_stack([sample.rewards, changes])
    return list(zip(inputs, sample.actions, past, targets, strict=True))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - np.nanmean(values, 0)) / np.maximum(np.nanstd(values, 0), 1e-9)


def _error(features: np.ndarray, target: np.ndarray) -> float:
    """Of a ridge regression, on the last quarter of the rows, which it has not seen."""
    (seen, unseen), (given, asked) = (np.split(x, [3 * len(x) // 4]) for x in (features, target))
    weights = np.linalg.solve(seen.T @ seen + 0.01 * np.eye(seen.shape[1]), seen.T @ given)
    return float(np.mean((unseen @ weights - asked) ** 2))
