"""What has been seen of some samples. It gives estimates, and no bound."""

from typing import Any, NamedTuple

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import f32


class Moments(NamedTuple):
    """`squares` is the sum of squared deviations from the mean."""

    samples: Any
    mean: Any
    squares: Any
    least: Any
    most: Any

    @staticmethod
    def empty(shape: tuple[int, ...] = ()) -> "Moments":
        zeros = xp.zeros(shape, xp.float32)
        return Moments(zeros, zeros, zeros, zeros + xp.inf, zeros - xp.inf)

    @staticmethod
    def of(values: Any, valid: Any) -> "Moments":
        """Along the last axis."""
        samples = f32(valid.sum()) + xp.zeros(values.shape[:-1], xp.float32)
        mean = xp.where(valid, values, 0).sum(-1) / xp.maximum(samples, 1)
        squares = (xp.where(valid, values - mean[..., None], 0) ** 2).sum(-1)
        least = xp.where(valid, values, xp.inf).min(-1)
        return Moments(samples, mean, squares, least, xp.where(valid, values, -xp.inf).max(-1))

    def joined(self, other: "Moments") -> "Moments":
        """Chan's update, which never subtracts two large sums."""
        samples, shift = self.samples + other.samples, other.mean - self.mean
        share = other.samples / xp.maximum(samples, 1)
        squares = self.squares + other.squares + self.samples * share * shift**2
        least, most = xp.minimum(self.least, other.least), xp.maximum(self.most, other.most)
        return Moments(samples, self.mean + share * shift, squares, least, most)

    def faded(self, kept: Any) -> "Moments":
        """As if only that share of the samples had been seen, for a mean that drifts."""
        shrink = xp.where(self.samples > 0, kept**0.25, 1)
        least, most = (self.mean + shrink * (end - self.mean) for end in (self.least, self.most))
        return Moments(
            f32(kept * self.samples), self.mean, f32(kept * self.squares), f32(least), f32(most)
        )

    @property
    def deviation(self) -> Any:
        return xp.sqrt(self.squares / xp.maximum(self.samples - 1, 1))

    @property
    def error(self) -> Any:
        """The standard error of the mean."""
        return self.deviation / xp.sqrt(xp.maximum(self.samples, 1))
