"""What this process may use. Imports no JAX."""

import contextlib
import os
from pathlib import Path

import loky

MOST_CORES = 16  # Beyond this, a batch leaves each core too little to do.
# How long a CPU device may wait for another. XLA takes it only from XLA_FLAGS, as it starts.
PATIENCE = "--xla_cpu_collective_call_terminate_timeout_seconds=1000000000"
MEMORY_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def cores() -> int:
    """Within this process's affinity and its container's quota."""
    return min(loky.cpu_count(), MOST_CORES)


def memory() -> int:
    """In bytes: the machine's, or the least of the limits on this process."""
    known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 2**62]
    with contextlib.suppress(ImportError):
        import resource

        limits += [
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        ]
    for file in MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_bytes()))
    return min(limit for limit in limits if limit > 0)
