"""The names that a request's `model` can take. None of them shows where a file lies."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from lora_kit import LazyModel, LoraKitError, Model
from lora_kit.commands import ModelSettings, quiet

Catalog = dict[str, str | None]  # the adapter for each name, or None for the base. The first is the default


def public_name(source: str | os.PathLike[str]) -> str:
    """A Hub id as it is, and of a path only the last part."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() or path.is_absolute() else os.fspath(source)


@contextlib.contextmanager
def serving(model: Model, first: str | None, lora: Mapping[str, str | os.PathLike[str]]) -> Iterator[Catalog]:
    """Load `lora` for the length of the block. `first` renames the model as it stands, with any active adapter."""
    active = model.active_adapter
    catalog: Catalog = {}
    ordinary = (name for name, info in model.adapter_info.items() if not info.is_stacked)
    for adapter in dict.fromkeys([active, None, *ordinary]):
        name = (adapter == active and first) or adapter or public_name(model.source.name)
        if adapter is None and name in catalog:  # one folder holds both
            name += "-base"
        _check_free(name, catalog)
        catalog[name] = adapter
    with contextlib.ExitStack() as stack:
        stack.callback(model.set_adapter, active)
        for name, source in lora.items():
            _check_free(name, catalog)
            catalog[name] = own = f"served-{uuid.uuid4().hex}"  # a served name may have dots, and an adapter's not
            with _blaming(name):
                model.load_adapter(
                    source, own, trainable=False, allow_different_base=model.settings.allow_different_base
                )
            stack.callback(model.remove_adapter, own)
        yield catalog


def check_adapters(
    model: str | os.PathLike[str], settings: ModelSettings, lora: Mapping[str, str | os.PathLike[str]]
) -> None:
    """Try them on the meta device, so that one that is missing or does not fit is found before the base is read."""
    with quiet():  # the real load gives the same notices
        empty = LazyModel(model, settings).meta
        for name, source in lora.items():
            with _blaming(name):  # only the first can change the vocabulary, so only it has to be attached
                (empty.read_adapter if empty.active_adapter else empty.load_adapter)(source)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except LoraKitError as error:
        raise LoraKitError(f"--lora {name}: {error}") from error


def _check_free(name: str, catalog: Catalog) -> None:
    if name in catalog:
        raise LoraKitError(f"Two models would be served as '{name}'. Rename one with --lora or --served-model-name.")
