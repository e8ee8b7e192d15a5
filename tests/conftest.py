import gc
import os
from pathlib import Path

import jax
import pytest

from cpi_jax._src.base.machine import PATIENCE

# Most of the tests' time would go into compiling. With these, and without LLVM's optimisations
# unless a test is marked `optimised`, it takes a quarter as long.
OLD_EMITTERS = {
    (0, 10): "--xla_cpu_use_fusion_emitters=false",
    (0, 11): "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
}
QUICK_TO_COMPILE = [
    "--xla_disable_hlo_passes=while-loop-invariant-code-motion",
    "--xla_cpu_parallel_codegen_split_count=1",
    OLD_EMITTERS.get(jax.__version_info__[:2], ""),
]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_TO_COMPILE).strip())
os.environ["XLA_FLAGS"] += f" {PATIENCE}"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
jax.config.update("jax_disable_most_optimizations", True)

# Test workers, and the processes that tests start, share what they compile. Left to itself, the
# command would use the user's own cache.
CACHE = {
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".pytest_cache" / "compiled"),
    "jax_persistent_cache_min_compile_time_secs": 0.05,
}
for name, value in CACHE.items():
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)

# Tracing makes many objects, and each full collection would search all of JAX's caches.
gc.set_threshold(200_000)

# With two devices, `solve` and `evaluate` take the sharded path, and `run` the plain one.
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def optimisation(request):
    optimised = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not optimised)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def models():
    """A folder of third-party model files, which the project does not ship."""
    if "CPI_JAX_MODELS" not in os.environ:
        pytest.skip("CPI_JAX_MODELS does not name a folder of model files")
    return Path(os.environ["CPI_JAX_MODELS"])


@pytest.fixture(autouse=True)
def _without_workers(monkeypatch):
    """Otherwise the machine's load would decide in which process an environment is stepped."""
    monkeypatch.setattr("cpi_jax._src.world.host.runner.WORTH_WORKERS", float("inf"))
