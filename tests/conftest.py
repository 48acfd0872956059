import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import FAMILIES, base
from toy_models import write_toy

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["LORA_KIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Toy models gain nothing from threads, and test workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """Folders of small random models by name: the reference ones, and transformers' architectures on demand."""
    root = tmp_path_factory.mktemp("toys")
    return functools.cache(lambda name: base(name) if name in FAMILIES else write_toy(name, root / name))
