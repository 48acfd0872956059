"""An adapter's folder: reading it, and checking it against a model without changing that model."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lora_kit.adapters.layout import Layout
from lora_kit.adapters.live import Adapters
from lora_kit.adapters.peft_config import from_peft_config
from lora_kit.adapters.record import RECORD, BaseRecord, checksum, read_record
from lora_kit.common import LoraKitError, name_some, read_json
from lora_kit.sources.folder import open_safetensors
from lora_kit.sources.hub import Repository
from lora_kit.sources.identity import config_changes

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
PREFIX = "base_model.model."

_WRAPPERS = re.compile(r"^(?:(?:module|backbone)\.)*(?:base_model\.model\.)?(?:(?:module|backbone)\.)*")
_INFIXES = (
    (re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."), ""),
    (re.compile(r"(lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|modules_to_save)\.default\b"), r"\1"),
    (re.compile(r"lora_magnitude_vector\.weight$"), "lora_magnitude_vector"),
    (re.compile(r"\.modules_to_save\."), "."),
)


def holds_adapter(repository: Repository) -> bool:
    return any((repository.folder / name).exists() for name in (CONFIG, WEIGHTS, PICKLED_WEIGHTS))


class StoredAdapter:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.name, self.folder = repository.name, repository.folder
        if not (self.folder / CONFIG).exists():
            raise LoraKitError(f"{self.name} has no {CONFIG}. Give the folder of a whole adapter.")
        self.config = read_json(self.folder / CONFIG)
        record = read_record(self.folder)
        self.record = record if record and record.adapter else None

    @property
    def base(self) -> tuple[str | None, str | None]:
        """The source and revision of the base that it names."""
        if self.record and self.record.base:
            return self.record.base.source, self.record.base.revision
        return self.config.get("base_model_name_or_path"), self.config.get("revision")

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By the keys in the file."""
        for name in (WEIGHTS, PICKLED_WEIGHTS):
            self._repository.fetch([name])
            if (path := self.folder / name).exists():
                break
        else:
            raise LoraKitError(f"{self.name} has no {WEIGHTS}. Copy the whole adapter folder.")
        if self.record and checksum(path) != self.record.checksum:
            raise LoraKitError(
                f"{path} does not match the checksum in {RECORD}: it was changed or damaged. Restore it or, if the "
                f"change was meant, delete {RECORD}."
            )
        if name == WEIGHTS:
            return open_safetensors(path).get_tensors()
        try:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
            return {str(key): tensor.detach() for key, tensor in loaded.items()}
        except Exception as error:  # whatever a damaged or hostile pickle makes torch raise
            raise LoraKitError(f"{path} is not a plain file of tensors. Get the adapter as {WEIGHTS}.") from error

    def check_base(self, base: BaseRecord) -> str | None:
        """How the base differs from the recorded one, if it does."""
        assert self.record and self.record.base
        trained_on = self.record.base
        if changed := config_changes(trained_on.config, base.config):
            return f"config: {name_some(changed)}"
        if base.weights != trained_on.weights:
            return "weights"
        return None if trained_on.vocabulary in (None, base.vocabulary) else "tokenizer"

    def fit(self, adapters: Adapters, read_base: Callable[[str], Tensor]) -> tuple[Layout, dict[str, Tensor]]:
        """The layout and the values on this model, if every tensor has a place and every place a tensor."""
        sites = adapters.sites
        if self.record and self.record.base and self.record.base.layers != sites.layer_count:
            raise LoraKitError(
                f"{self.name} was trained on a base of {self.record.base.layers} layers, and this one has "
                f"{sites.layer_count}. Load it on {self.record.base.source}."
            )
        layout = from_peft_config(self.config, sites, self.plain_tensors, self.name)
        tensors = dict(self.plain_tensors)
        places = layout.tensors(sites)
        copies = {key: tensors.pop(key) for key in list(tensors) if key not in places and _base_name(key, adapters)}
        self._check_tensors(tensors, places)
        for key, copy in copies.items():
            self._check_base_copy(key, copy, read_base(str(_base_name(key, adapters))))
        if self.record and self.record.adapter:
            self._check_record(self.record.adapter, layout)
            layout = self.record.adapter
        elif self.config.get("ensure_weight_tying"):
            tied = (tuple(name for name in names if name in tensors) for names in sites.ties)
            layout = layout.model_copy(update={"shared": tuple(names for names in tied if len(names) > 1)})
        layout.check(sites)
        for first, *others in layout.shared:
            if odd := [key for key in others if not torch.equal(tensors[key], tensors[first])]:
                raise LoraKitError(f"In {self.name}, {first} and {odd[0]} are shared, yet differ. Restore the adapter.")
        return layout, tensors

    @functools.cached_property
    def plain_tensors(self) -> dict[str, Tensor]:
        """By the model's own names, without what wrappers added."""
        found: dict[str, Tensor] = {}
        for stored_key, tensor in self.tensors.items():
            key = stored_key
            for pattern, replacement in _INFIXES:
                key = pattern.sub(replacement, key)
            key = key.removeprefix(PREFIX) if self.record else _WRAPPERS.sub("", key)
            if found.setdefault(key, tensor) is not tensor:
                raise LoraKitError(f"{self.name} has two tensors for {key}. Save the adapter again, alone.")
        return found

    def _check_tensors(self, tensors: Mapping[str, Tensor], places: Mapping[str, tuple[tuple[int, ...], Any]]) -> None:
        if empty := [key for key, tensor in tensors.items() if not tensor.numel()]:
            raise LoraKitError(
                f"{self.name} has empty tensors: {name_some(empty)}. A sharded run (ZeRO-3 or FSDP) saved it without "
                "gathering them. Export it again from that run's checkpoint."
            )
        problems = {
            "tensors with no place in the model": [key for key in tensors if key not in places],
            "places with no tensor": [key for key in places if key not in tensors],
            "tensors of the wrong shape": [
                f"{key} is {list(tensors[key].shape)}, not {list(shape)}"
                for key, (shape, _) in places.items()
                if key in tensors and tensors[key].shape != shape
            ],
        }
        if found := [f"{kind}: {name_some(keys, 3)}" for kind, keys in problems.items() if keys]:
            raise LoraKitError(
                f"{self.name} does not fit this model. It has {'; '.join(found)}. "
                f"Load it on the base that it was trained on ({self.base[0]}), with its own {CONFIG}."
            )
        if not tensors:
            raise LoraKitError(f"{self.name} holds no adapter weights. Export it again from its run.")
        if bad := [key for key, t in tensors.items() if not t.is_floating_point() or not t.float().isfinite().all()]:
            raise LoraKitError(
                f"{self.name} has values that are not finite floats in {name_some(bad)}. Use an earlier save."
            )

    def _check_base_copy(self, key: str, copy: Tensor, base: Tensor) -> None:
        """PEFT saves the base's head beside a LoRA on it, and loads that copy over the base's own."""
        narrow = min(base.dtype, copy.dtype, key=lambda dtype: dtype.itemsize)
        if base.shape != copy.shape or not (base.is_meta or torch.equal(base.to("cpu", narrow), copy.to(narrow))):
            raise LoraKitError(
                f"{self.name} holds {key}, a copy of a base weight that differs from this base's. "
                "Load it on the base that it was trained on."
            )

    def _check_record(self, recorded: Layout, configured: Layout) -> None:
        def agree(name: str) -> bool:
            ours, theirs = recorded.modules.get(name), configured.modules.get(name)
            if ours is None or theirs is None:
                return False
            same_size = (ours.shape, ours.rank, ours.alpha) == (theirs.shape, theirs.rank, theirs.alpha)
            return same_size and math.isclose(ours.scaling, theirs.scaling)

        odd = [name for name in recorded.modules | configured.modules if not agree(name)]
        odd += recorded.whole_modules.keys() ^ configured.whole_modules.keys()
        odd += [flag for flag in ("rslora", "dora") if getattr(recorded, flag) != getattr(configured, flag)]
        if odd:
            raise LoraKitError(
                f"In {self.name}, {CONFIG} and {RECORD} disagree on the modules, shapes, ranks or scaling of "
                f"{name_some(odd, 3)}. Restore the edited file or, if the change was meant, delete {RECORD}."
            )


def _base_name(key: str, adapters: Adapters) -> str | None:
    name = re.sub(r"\.(base_layer|original_module)\.", ".", key)
    return name if name in adapters.sites.parameter_shapes else None
