"""Refuses work that cannot fit, before XLA fails with no word of the cause."""

from cpi_jax._src.base import machine
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.kernels import devices


class TooLarge(InputError):
    """A program needs more memory than its device has."""


def memory_of_a_device() -> int:
    """In bytes. CPU devices share the machine's."""
    limit = (devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or machine.memory()


def require_memory(size: float, user: str, advice: str) -> None:
    if size > (there := memory_of_a_device()):
        raise TooLarge(
            f"{user} needs about {size / 1e9:.1f} GB of memory, and there are {there / 1e9:.1f}. "
            f"{advice}"
        )
