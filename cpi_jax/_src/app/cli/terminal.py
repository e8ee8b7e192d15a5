"""What every command does with the terminal: warnings and standard output."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from cpi_jax._src.app.cli.runtime import configure_jax, remember_tests


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Set JAX up, and keep standard output for the result: users' files may print."""

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        print(f"warning: {message}", file=sys.stderr)

    configure_jax()
    remember_tests()
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.showwarning = show
        yield
