"""Whole processes."""

import contextlib
import os
import subprocess
import sys
import tempfile

SOLVE = "-m", "cpi_jax", "solve", "chain:n=10", "--epsilon", "0.01", "--discount", "0.9"


def process(arguments, cache):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = cache
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return 1, 0


def import_jax():
    return lambda: process(["-c", "import jax"], "")


def solve(kept):
    """With an empty cache, or with the one in the folder `kept`."""

    def run():
        with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as cache:
            return process(SOLVE, cache)

    return run
