import os
from pathlib import Path

import jax
import pytest

# Most of the tests' time goes into compiling, which XLA's older code generator does in half.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

# With two devices, `solve` and `evaluate` take the sharded path, and `run` the plain one.
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(scope="session")
def models():
    """A folder of third-party model files, which the project does not ship."""
    if "CPI_JAX_MODELS" not in os.environ:
        pytest.skip("CPI_JAX_MODELS does not name a folder of model files")
    return Path(os.environ["CPI_JAX_MODELS"])
