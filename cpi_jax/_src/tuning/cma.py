"""CMA-ES, by the equations of Hansen's tutorial (2016), with positive weights.

The NumPy libraries for it cannot run under `jit` or be kept in a checkpoint of arrays, and those in
JAX would bring Flax to every user. tests/test_tuning.py compares it with `cmaes`.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import f32


class Strategy(NamedTuple):
    """It samples from N(`mean`, `step`² · `covariance`)."""

    mean: Any
    step: Any
    covariance: Any
    step_path: Any
    covariance_path: Any
    generations: Any

    @staticmethod
    def around(mean: Any, step: float) -> "Strategy":
        size = len(mean)
        return Strategy(*map(f32, (mean, step, np.eye(size), np.zeros(size), np.zeros(size), 0)))

    @property
    def population(self) -> int:
        return 4 + int(3 * math.log(len(self.mean)))

    @property
    def deviations(self) -> Any:
        return self.step * xp.sqrt(xp.diag(self.covariance))

    def samples(self, normals: Any) -> Any:
        return self.mean + self.step * normals @ self._power(0.5)

    def told(self, ranked: Any) -> "Strategy":
        """The next generation's, given this one's samples from the best to the worst."""
        size, weights = len(self.mean), _weights(len(ranked))
        mass = 1 / float((weights**2).sum())
        moves = (ranked[: len(weights)] - self.mean) / self.step
        move, generations = weights @ moves, self.generations + 1

        # The step grows if successive moves agree.
        rate = (mass + 2) / (size + mass + 5)
        damping = 1 + rate + 2 * max(0, math.sqrt((mass - 1) / (size + 1)) - 1)
        step_path = _followed(self.step_path, self._power(-0.5) @ move, rate, mass)
        usual = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
        length = xp.linalg.norm(step_path) / usual
        step = self.step * xp.exp(xp.minimum(rate / damping * (length - 1), 1))
        calm = length / xp.sqrt(1 - (1 - rate) ** (2 * generations)) < 1.4 + 2 / (size + 1)

        # The covariance stretches along the path, and along this generation's better moves.
        rate = (4 + mass / size) / (size + 4 + 2 * mass / size)
        path = _followed(self.covariance_path, calm * move, rate, mass)
        of_path = 2 / ((size + 1.3) ** 2 + mass)
        of_moves = min(1 - of_path, 2 * (mass - 2 + 1 / mass) / ((size + 2) ** 2 + mass))
        kept = 1 - of_path - of_moves + of_path * rate * (2 - rate) * ~calm
        covariance = kept * self.covariance + of_path * xp.outer(path, path)
        covariance += of_moves * (weights * moves.T) @ moves
        found = self.mean + self.step * move, step, covariance, step_path, path, generations
        return jax.tree.map(f32, Strategy(*found))

    def _power(self, exponent: float) -> Any:
        """Of the covariance."""
        scales, axes = xp.linalg.eigh(self.covariance)
        return axes * xp.maximum(scales, 1e-7 * scales.max()) ** exponent @ axes.T


def _weights(population: int) -> np.ndarray:
    weights = math.log((population + 1) / 2) - np.log(np.arange(1, population // 2 + 1))
    return (weights / weights.sum()).astype(np.float32)


def _followed(path: Any, move: Any, rate: float, mass: float) -> Any:
    return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mass) * move
