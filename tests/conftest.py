import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import lora_kit
import recorded_graphs
from checked_passes import check_passes
from look_alikes import write_look_alike
from lora_kit.cli.app import build_app
from lora_kit.plugin.registry import registry
from support import FAMILIES, MORE_FAMILIES, OWN_TEST_FAMILIES, base, few_curves, shared
from toy_models import write_toy, write_unmasked

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` tells the Hub of each local file that it reads


@pytest.fixture(scope="session", autouse=True)
def _same_on_every_machine(tmp_path_factory):
    os.environ["LORA_KIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))
    os.environ["LORA_KIT_CPU_BF16"] = "0"  # so that --dtype auto is float32
    # Toy models gain nothing from threads, and test workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection walks all that has been imported
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _few_curves():
    with few_curves():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["float32 products", "bfloat16 products"])
def native_bfloat16(request, monkeypatch):
    """Runs a test as on a CPU without bfloat16 instructions, then as on one with them. PyTorch can emulate them."""
    native = request.param == "bfloat16 products"
    monkeypatch.setenv("LORA_KIT_CPU_BF16", str(int(native)))
    return native


@pytest.fixture
def checked(monkeypatch):
    return check_passes(monkeypatch)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """Folders of small random models by name: the reference ones, and transformers' architectures on demand."""
    root = tmp_path_factory.mktemp("toys")

    @functools.cache
    def toy(name):
        if name == "diffusion-gemma":
            return lora_kit.init(name, root / name)
        return (
            base(name)
            if name in (*FAMILIES, *MORE_FAMILIES, *OWN_TEST_FAMILIES, "nemotron")
            else write_toy(name, root / name)
        )

    return toy


@pytest.fixture(scope="session")
def unmasked(toys, tmp_path_factory):
    """Folders of causal toys with no mask token, by name and by whether they have spare rows."""
    return functools.cache(lambda name, spare: write_unmasked(toys(name), tmp_path_factory.mktemp(name), spare))


@pytest.fixture(params=["synthetic", "real"])
def public_data(request, tmp_path):
    """A public data set by name: first a synthetic one in its layout, then the real one if it is at hand."""
    return lambda name: shared(f"data/{name}") if request.param == "real" else write_look_alike(tmp_path / name)


@pytest.fixture
def plugins():
    """For tests that register plugins or switch them off. The installed ones come back afterwards."""
    build_app()  # a command takes its flags when it is first imported, and would keep those of a test's plugin
    yield
    registry.cache_clear()


@pytest.fixture
def graphs(monkeypatch, caplog):
    caplog.set_level("INFO", "lora_kit")
    monkeypatch.setattr("lora_kit.builtin.kernels.graphs._PASSES_BEFORE", 2)
    return recorded_graphs.install(monkeypatch)
