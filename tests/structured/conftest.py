import functools

import pytest

from lora_kit_structured import settings
from lora_kit_structured.compiled import compile_apart
from lora_kit_structured.compiler import compile_here
from structured.decoding_ways import WAYS
from support import load


@pytest.fixture(autouse=True)
def _compile_in_this_process(monkeypatch):
    """A process for each of hundreds of schemas would take minutes."""
    monkeypatch.setattr(settings, "compile_apart", functools.cache(compile_here))


@pytest.fixture
def apart(_compile_in_this_process, monkeypatch):
    monkeypatch.setattr(settings, "compile_apart", compile_apart)


@pytest.fixture(scope="session")
def model_of(toys):
    @functools.cache
    def make(way):
        name, options, _ = WAYS[way]
        return load(toys(name), **options)

    return make
