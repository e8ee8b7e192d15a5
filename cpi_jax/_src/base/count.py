"""An exact counter in two 32-bit words: int32 wraps at 2.1e9 steps, float32 stalls at 1.7e7."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import Pytree, f32, i32, is_traced, select

WORD = 2**30
LARGEST = 10**18


class Count(Pytree):
    """The whole number `high · 2³⁰ + low`. `int(count)` and `np.asarray(count)` read it."""

    high: jax.Array
    low: jax.Array

    @staticmethod
    def of(value: Any) -> "Count":
        """The floor of a non-negative number."""
        if isinstance(value, Count):
            return value
        if not is_traced(value):
            return Count(*np.array(divmod(int(value), WORD), np.int32))
        if not jnp.issubdtype(jnp.result_type(value), jnp.integer):
            value = jnp.clip(value, 0, float(LARGEST))
        return Count(*map(i32, jnp.divmod(value, WORD)))

    def __add__(self, other: "Count") -> "Count":
        low = self.low + other.low
        return Count(self.high + other.high + (low >> 30), low & (WORD - 1))

    def __sub__(self, other: "Count") -> "Count":
        low = self.low - other.low
        return Count(self.high - other.high + (low >> 30), low & (WORD - 1))

    def minimum(self, other: "Count") -> "Count":
        return select((self - other).high < 0, self, other)

    def clipped(self) -> jax.Array:
        """The count as an int32, at most 2³⁰."""
        return i32(xp.where(self.high > 0, WORD, self.low))

    def rounded(self) -> jax.Array:
        """The count as a float32."""
        return f32(self.high) * WORD + f32(self.low)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.asarray(self.high, np.int64) * WORD + np.asarray(self.low, np.int64)
        return np.asarray(whole, dtype)

    def __int__(self) -> int:
        return int(np.asarray(self))
