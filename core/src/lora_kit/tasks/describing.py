"""Describes a model or an adapter without loading its weights."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from lora_kit.adapters import StoredAdapter, holds_adapter
from lora_kit.common import LoraKitError
from lora_kit.keywords import SourceOptions
from lora_kit.model.loading import resolve
from lora_kit.model.records import base_identity
from lora_kit.parts import ModelParts, parts_of
from lora_kit.plugin.registry import registry
from lora_kit.settings import SourceSettings, split_options, takes
from lora_kit.sources.hub import locate


@takes(SourceSettings)
def inspect(path: str | os.PathLike[str], **options: Unpack[SourceOptions]) -> dict[str, Any]:
    """What `lora-kit inspect --json` prints: `model` for a model or an adapter's base, and any `adapter`."""
    (settings,) = split_options(options, SourceSettings)
    try:
        model_spec = resolve(path, settings)
    except LoraKitError as error:
        is_repository = (
            isinstance(path, str | os.PathLike) and str(path) not in registry().claims and not Path(path).is_file()
        )
        if not is_repository or not holds_adapter(repository := locate(os.fspath(path), settings.revision)):
            raise
        adapter = _describe_adapter(StoredAdapter(repository), None)
        return {"adapter": adapter} | ({} if "stacked_on" in adapter else {"base_problem": str(error)})
    model = parts_of(model_spec.meta_model())
    described = {"model": _describe_model(model)}
    return described | ({"adapter": _describe_adapter(model_spec.adapter, model)} if model_spec.adapter else {})


def _describe_model(model: ModelParts) -> dict[str, Any]:
    targets, repeats = model.network.targets, model.network.targets.repeats
    return {
        "source": model.source.name,
        "revision": model.source.revision,
        "backbone": model.network.backbone.name,
        "mask_token": model.tokens.mask_token,
        "layers": len(targets.blocks),
        "parameters": sum(math.prod(shape) for name, shape in targets.parameter_shapes.items() if name not in repeats),
        # Hashing must not start a download of many gigabytes.
        "identity": base_identity(model).weights if model.source.is_downloaded else None,
        "modules": _by_kind(
            (name, {"roles": list(target.roles), "shape": list(target.shape)})
            for name, target in targets.modules.items()
        ),
    }


def _describe_adapter(stored: StoredAdapter, model: ModelParts | None) -> dict[str, Any]:
    record = stored.record
    layout = model.adapters.layouts[model.adapters.named(None)] if model else record.adapter if record else None
    if layout:
        facts = {name: module.model_dump(mode="json") for name, module in layout.modules.items()}
    else:
        facts = {
            key.split(".lora_")[0]: {"rank": len(a)}
            for key, a in stored.tensors.items()
            if re.search(r"\.lora_(\w+_)?A", key)
        }
    roles = {name: {"roles": list(model.network.targets[name].roles)} if model else {} for name in facts}
    shared = (key for group in (layout.shared if layout else ()) for key in group[1:])
    repeats = sum(stored.plain_tensors[key].numel() for key in shared if key in stored.plain_tensors)
    twins = tuple(f"{name}." for name in model.network.targets.twins.values()) if model else ()
    repeats += sum(tensor.numel() for key, tensor in stored.plain_tensors.items() if key.startswith(twins))
    return {
        "source": stored.name,
        "base": stored.base[0],
        "backbone": record.backbone if record else None,
        "base_identity": record.base.weights if record and record.base else None,
        "checksum": record.checksum if record else None,
        "parameters": sum(tensor.numel() for tensor in stored.tensors.values()) - repeats,
        "bytes": sum(tensor.nbytes for tensor in stored.tensors.values()),
        **(layout.model_dump(mode="json", exclude={"modules"}) if layout else {}),
        **({"stacked_on": str(record.stacked_on)} if record and record.stacked_on else {}),
        "training": record.training if record else None,
        "modules": _by_kind((name, roles[name] | facts[name]) for name in facts),
    }


def _by_kind(modules: Iterable[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """One entry for the modules that differ only in their layer or expert."""
    kinds: dict[str, dict[str, Any]] = {}
    for name, facts in modules:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        kind = kinds.setdefault(f"{pattern} {facts}", {"name": pattern, **facts, "layers": [], "count": 0})
        kind["count"] += 1
        if (layer := re.search(r"\.(\d+)\.", name)) and int(layer[1]) not in kind["layers"]:
            kind["layers"].append(int(layer[1]))
    return list(kinds.values())
