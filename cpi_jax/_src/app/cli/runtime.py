"""The process-wide settings that the command makes, and the library never does."""

import gc
import os
import stat
import sys
from pathlib import Path

from cpi_jax._src.base.machine import PATIENCE, cores

BEFORE_JAX = "jax" not in sys.modules  # Otherwise XLA may have read its flags already.
QUIET = "--xla_cpu_collective_call_warn_stuck_timeout_seconds=1000000000"


def configure_jax() -> None:
    """Use every core and keep compiled programs, unless the environment already says how."""
    if "jax" not in sys.modules:  # The process is ours. Imports and tracing leave little garbage.
        gc.set_threshold(10**6)
    import jax

    flags = os.getenv("XLA_FLAGS", "")
    chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in flags
    if not chosen:
        try:
            jax.config.update("jax_num_cpu_devices", cores())
        except RuntimeError:  # The command was called from a program that has already used JAX.
            return
    # XLA aborts on a flag that it does not know, as a later release might not.
    if BEFORE_JAX and QUIET not in flags and jax.__version_info__ < (0, 13):
        os.environ["XLA_FLAGS"] = f"{PATIENCE} {QUIET} {flags}"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (cache := _private_cache()):
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def remember_tests() -> None:
    """Keep the ledger of tests on held-out scenarios from one command to the next."""
    from cpi_jax._src.app.runs.held_out import ledger

    if cache := _private_cache():
        ledger.keep_in(cache / "held-out")


def _private_cache() -> Path | None:
    """Whoever can write to the cache can run code as its user, so it must be the user's alone."""
    try:
        folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpi-jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):
        return None
    shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if hasattr(os, "getuid") and found.st_uid == os.getuid() and not shared else None
