"""A base with its adapter added in, read one tensor at a time."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_kit.adapters.merging import Merger, checked_cast
from lora_kit.common import LoraKitError, name_some
from lora_kit.common.devices import dtype_name
from lora_kit.layers.weights import check_floats, check_tensors, read_tied, stored_name
from lora_kit.model.loading import ModelSpec, resolve
from lora_kit.model.model import Model
from lora_kit.model.records import config_of, verify_base
from lora_kit.network.resizing import resized, resized_config
from lora_kit.network.targets import TargetMap
from lora_kit.parts import parts_of
from lora_kit.plugin import LoadRequest
from lora_kit.settings import SourceSettings
from lora_kit.sources import Source, TensorInfo
from lora_kit.sources.identity import config_changes
from lora_kit.sources.tokenizer import find_tokenizer

_FREE_KEYS = ("tie_word_embeddings", "tied_head", "vocabulary")  # that a merge may change
_KEEP = "Keep it as an adapter, or merge in memory with load(..., merge=True)."


class Weight(NamedTuple):
    shape: tuple[int, ...]
    roles: tuple[str, ...]
    """As in `LoraTargets`. A bias has those of its matrix."""
    layer: int | None


class MergedSource(Source):
    """The checkpoint that merging gives, in the base's own layout. With no adapter, that is the base.

    No weight is downloaded or read before a member other than `model` and `weights` is used.
    """

    def __init__(self, model: str | os.PathLike[str], settings: SourceSettings) -> None:
        if settings.quantize:
            raise LoraKitError(
                "A merge is written in full precision. Leave out --quantize, and use it when loading the result."
            )
        self._spec = resolve(model, settings)
        self._dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self._base, self.name, self.folder = self._spec.source, self._spec.source.name, self._spec.source.folder
        self._updates = functools.lru_cache(2)(self._update)  # the pieces of a layer's two fused parameters alternate
        self.inputs = self._spec.inputs()
        """The files and folders that it is read from, by what they are."""

    @functools.cached_property
    def model(self) -> Model:
        """On the meta device: its structure, its tokenizer and its settings."""
        return self._spec.meta_model()

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """Every parameter, in the module's order, under the name that checkpoints use. Routed experts come last."""
        targets = self._targets
        experts = [target for target in targets.modules.values() if target.kind == "expert"]
        stacks = {f"{target.path}.weight" for target in experts}
        found = {}
        for name, shape in targets.parameter_shapes.items():
            target = targets.modules.get(name.rpartition(".")[0]) or targets.parameters.get(name)
            if name not in stacks:
                found[name] = Weight(shape, target.roles if target else (), targets.place(name)[0])
        for target in experts:
            found[target.weight] = Weight(
                (target.count,) * target.is_parameter + target.shape, target.roles, target.layer
            )
        return found

    @property
    def is_tied(self) -> bool:
        """Whether the merged head is the merged embedding."""
        return self._targets.is_head_tied and not self.unties

    @property
    def unties(self) -> bool:
        """Whether weights that the base ties are no longer equal."""
        return bool(self._merger and self._merger.unties)

    def parameter(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """One of `weights`, on the CPU, as stored. One that the adapter changes is rounded once, to any `dtype`."""
        if name not in self._checked_names:
            raise LoraKitError(f"{self.name} does not store {name} under that name, so it cannot be read.")
        base = read_tied(self.model.module, self._base, self._targets.tied_to(name))
        if self._merger and name in self._merger.changed:
            return self._merger.merged(name, base, dtype or base.dtype)
        return resized(name, base, self._targets)

    def drift(self) -> tuple[float, float] | None:
        """Of the adapter's update to what was read: the error from rounding, and the share kept. Warns if it is low."""
        drift = self._merger and self._merger.report_drift()
        return (drift.size, drift.kept) if drift else None

    @functools.cached_property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        changes: dict[str, Any] = {"tie_word_embeddings": False} if self.unties else {}
        if key := self.model.backbone.block_size_key:  # other engines read it there, and not in our record
            changes[key] = self.model.block_size
        if self._dtype:
            names = {"dtype", "torch_dtype"} & self._base.config.keys() or ["dtype"]
            changes |= dict.fromkeys(names, dtype_name(self._dtype))
        return resized_config(self._base.config, self._targets) | changes

    def tokenizer_folder(self) -> Path:
        return files[0].parent if (files := parts_of(self.model).tokens.files) else find_tokenizer(self._base)

    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each with the shape and the file of the base's tensor that it is made from."""
        return {name: self._base.tensors()[stored] for name, (stored, _) in self._origins.items()}

    def read(self, name: str) -> Tensor:
        (stored, parameter), merger = self._origins[name], self._merger
        base = self._base.read(stored)
        dtype = self._dtype or base.dtype
        if merger and parameter and parameter in merger.changed:
            if parameter in self._stored_names:
                return merger.merged(parameter, base, dtype)
            return merger.rounded(name, base, self._updates(parameter)[name] + (0 if merger.is_full else base), dtype)
        base = resized(parameter or name, base, self._targets)
        is_weight = parameter or (name.endswith(".weight") and base.is_floating_point())
        return checked_cast(name, base, dtype) if self._dtype and is_weight else base

    @property
    def _targets(self) -> TargetMap:
        return parts_of(self.model).network.targets

    @functools.cached_property
    def _origins(self) -> dict[str, tuple[str, str | None]]:
        """Of each tensor: the base's that it is read from, and the parameter that it is, or is a piece of."""
        found: dict[str, tuple[str, str | None]] = {name: (name, None) for name in self._base.tensors()}
        for parameter, name in self._stored_names.items():
            if parameter.endswith(name) or self.unties:  # else it is stored only under a tied name, and stays so
                found[name if parameter.endswith(name) else parameter] = name, parameter
        for parameter in sorted(self._merger.changed - self._stored_names.keys()) if self._merger else ():
            found |= {name: (name, parameter) for name in self._pieces(parameter)}
        return found

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        """Each parameter's name in the checkpoint, which may hold it under a tied name."""
        model, found = self.model, {}
        for name in (*self._targets.parameter_shapes, *(target.weight for target in self._targets.modules.values())):
            spellings = (stored_name(model.module, model.source, a) for a in (name, *self._targets.tied_to(name)))
            if match := next(filter(None, spellings), None):
                found[name] = match
        check_floats(model.source, dict.fromkeys(found.values(), True))
        return found

    @functools.cached_property
    def _checked_names(self) -> dict[str, str]:
        """Those names, once the checkpoint has passed the check that loading makes. The meta device skips it."""
        source, trusts = self._spec.source, self._spec.settings.trust_remote_code
        request = LoadRequest(source=source, dtype=torch.float32, device=torch.device("meta"), trust_remote_code=trusts)
        bare = self._spec.installed.ask("load", request=request)  # with no adapter and no new tokens
        if bare.fillable:
            check_tensors(bare.module, source, bare.fillable.unused)
        return self._stored_names

    @functools.cached_property
    def _merger(self) -> Merger | None:
        if (stored := self._spec.adapter) is None:
            return None
        verify_base(parts := parts_of(self.model), stored, self._spec.settings.allow_different_base)
        names = self._stored_names
        return Merger(*stored.fit(parts.adapters, lambda name: self._base.read(names[name])), self._targets)

    def check(self) -> None:
        """Raise unless a model that is built from `config` is the merged one."""
        merged = parts_of(ModelSpec(self, self._spec.installed, self._spec.settings, None, None).meta_model())
        if merged.tokens.vocabulary_size != (size := self._targets.vocabulary_size):
            raise LoraKitError(
                f"This adapter has a vocabulary of {size:,} tokens, which the model's config has no key for. {_KEEP}"
            )
        free, own = (*_FREE_KEYS, self.model.backbone.block_size_key), config_of(parts_of(self.model))
        before = {key: value for key, value in resized_config(own, self._targets).items() if key not in free}
        if changes := config_changes(before, config_of(merged)):
            raise LoraKitError(
                f"This adapter needs the head untied, which would change the model ({name_some(changes)}). {_KEEP}"
            )

    def _as_stored(self, parameter: str, values: Tensor) -> dict[str, Tensor]:
        """Undo the renaming and the fusing of experts that transformers does on loading."""
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self.model.module, {parameter: values})

    def _update(self, parameter: str) -> dict[str, Tensor]:
        assert self._merger
        return self._as_stored(parameter, self._merger.update(parameter))

    def _pieces(self, parameter: str) -> list[str]:
        """The checkpoint's tensors that make up a parameter which it does not hold under that name."""
        stored, shape, merger = self._base.tensors(), self._targets.parameter_shapes.get(parameter), self._merger
        is_apart = merger and (merger.is_full or merger.only_adds_to(parameter))
        if shape and is_apart and isinstance(self.model.module, PreTrainedModel):
            pieces = self._as_stored(parameter, torch.empty(shape, device="meta"))
            if all(name in stored and stored[name].shape == piece.shape for name, piece in pieces.items()):
                return list(pieces)
        raise LoraKitError(
            f"The checkpoint stores {parameter} in another form, so it cannot be merged on disk. "
            "Use load(..., merge=True), then its module's save_pretrained."
        )
