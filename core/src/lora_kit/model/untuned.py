"""The model that an adapter's tuning began with, to compare the adapter against."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_kit.adapters import read_record
from lora_kit.common import LoraKitError, log
from lora_kit.common.logs import quiet
from lora_kit.model.decoding_options import foreign_options
from lora_kit.model.loading import ModelSpec, resolve
from lora_kit.model.model import Model
from lora_kit.model.records import usage_options
from lora_kit.plugin.registry import registry
from lora_kit.settings import ModelSettings, flag


class Untuned:
    """The base of a tuned model as it was before tuning: with its own attention, tokens and chat template."""

    def __init__(self, tuned: Model) -> None:
        if tuned.active_adapter is None:
            raise LoraKitError("--compare-base needs an adapter. Give a run's folder as MODEL, or add --adapter.")
        with quiet():
            self._spec = _base_spec(tuned)
            self._meta_model = self._spec.meta_model()
        self._shared = tuned if _reading(self._meta_model) == _reading(tuned) and not tuned._merged else None
        self._announced: set[str] = set()

    def __repr__(self) -> str:
        return f"<Untuned {self._spec.source.name} as {self._meta_model.backbone.name}>"

    @functools.cached_property
    def model(self) -> Model:
        """The tuned model itself if only its adapter differs, and else a second one, which is loaded on first use.
        Either way, use it within `using_adapter(None)`.
        """
        return self._shared or self._spec.load()

    def decoding_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the tuned model's decoding options that the base's decoder takes. The others are announced."""
        foreign = foreign_options(self._meta_model, options)
        if new := sorted(foreign - self._announced):
            log.warning(f"The base runs as {self._meta_model.backbone.name}, without {', '.join(map(flag, new))}.")
        self._announced |= foreign
        return {name: value for name, value in options.items() if name not in foreign}


def _base_spec(tuned: Model) -> ModelSpec:
    changed = {"adapter", "add_tokens", "block_size", "full_attention", "backbone", "tokenizer"}
    changed |= {"template"} if tuned.settings.template == "plain" else set()
    options = {name: value for name, value in tuned.settings.given().items() if name not in changed}
    options |= {"no_adapter": True, "revision": tuned.source.revision, "tokenizer": _own_tokenizer(tuned)}
    backbone = tuned.backbone.name
    if tuned.backbone.is_diffusion and (causal := _converted_from(tuned)):
        backbone, options = causal, options | {"mask_token": None}
    return resolve(tuned.source.name, ModelSettings.take_from(options | {"backbone": backbone}))


def _converted_from(tuned: Model) -> str | None:
    """The backbone of a checkpoint that was never a diffusion model. A merged one's record says what it has become."""
    if record := tuned.source.folder and read_record(tuned.source.folder):
        own = next(iter(registry().claims.get(record.backbone, ())), None) if not record.adapter else None
        if own:
            return None if own.backbone.is_diffusion else own.backbone.name
    with contextlib.suppress(LoraKitError):  # only the user's --backbone takes it
        own = registry().detect(tuned.source.config, tuned.source.name)
        return None if own.backbone.is_diffusion else own.backbone.name
    return None


def _own_tokenizer(tuned: Model) -> str | None:
    """The user's --tokenizer. One that is saved with an adapter has the adapter's tokens."""
    name, seen = tuned.settings.tokenizer, set()
    while name and (Path(name) / "adapter_config.json").exists():
        seen.add(name)
        record = read_record(Path(name))
        name = record.base.supplied.get("tokenizer") if record and record.base else None
        name = None if name in seen else name
    return name


def _reading(model: Model) -> object:
    return model.backbone.name, usage_options(model), model.chat.fingerprint, model.vocabulary_size
