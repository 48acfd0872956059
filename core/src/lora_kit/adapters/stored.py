"""An adapter's folder: reading it, and checking it against a model without changing that model."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.adapters.live import Adapters
from lora_kit.adapters.names import Naming, base_name, namings, with_todays_axes, without_twins, without_wrappers
from lora_kit.adapters.peft_config import FULL, from_peft_config, unknown_keys
from lora_kit.adapters.record import RECORD, BaseRecord, checksum, read_record
from lora_kit.common import LoraKitError, name_some, read_json
from lora_kit.network.resizing import resized
from lora_kit.network.targets import TargetMap
from lora_kit.sources.folder import open_safetensors
from lora_kit.sources.hub import Repository
from lora_kit.sources.identity import config_changes
from lora_kit.sources.tokenizer import ADAPTER_CONFIG, tokenizer_files

CONFIG = ADAPTER_CONFIG
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"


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

    def ordinary(self) -> "StoredAdapter":
        """Itself, if all tokens can take it."""
        if self.record and self.record.stacked_on:
            raise LoraKitError(
                f"{self.name} is a drafter: an adapter for draft tokens only, which would ruin the model's answers if "
                f"it were loaded or merged as others are. Give it as --drafter, with "
                f"{self.record.stacked_on.source or self.base[0]} as MODEL."
            )
        return self

    @property
    def has_tokenizer(self) -> bool:
        """Whether a tokenizer, or some part of one such as a template, was saved beside it."""
        return bool(tokenizer_files(self.folder))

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
            other = "" if self.record.stacked_on else f" or, if the change was meant, delete {RECORD}"
            raise LoraKitError(
                f"{path} does not match the checksum in {RECORD}: it was changed or damaged. Restore it{other}."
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

    def vocabulary_size(self, adapters: Adapters) -> int | None:
        """How many tokens it has rows for, if it says."""
        if self.record:
            return self.record.vocabulary_size
        targets = adapters.targets
        width = targets[targets.head].shape[1]
        for key, tensor in self._naming(adapters).tensors.items():
            module, _, factor = key.partition(".lora_")
            if base_name(key, targets) in targets.token_tables and tensor.shape[1:] == (width,):
                return len(tensor)
            if (
                f"{module}.weight" in targets.token_tables
                and factor in ("embedding_A", "B.weight")
                and tensor.dim() == 2
            ):
                return tensor.shape[1 if factor == "embedding_A" else 0]
        return None

    def fit(
        self, adapters: Adapters, read_base: Callable[[str], Tensor], vocabulary_size: int | None = None
    ) -> tuple[AdapterLayout, dict[str, Tensor]]:
        """The layout and the values on this model, if every tensor has a place and every place a tensor.

        `vocabulary_size` is one that the model is about to be given.
        """
        targets = adapters.targets.with_vocabulary(vocabulary_size) if vocabulary_size else adapters.targets
        if self.record and self.record.base and self.record.base.layers != len(targets.blocks):
            raise LoraKitError(
                f"{self.name} was trained on a base of {self.record.base.layers} layers, and this one has "
                f"{len(targets.blocks)}. Load it on {self.record.base.source}."
            )
        if (size := self.vocabulary_size(adapters)) and size != targets.vocabulary_size:
            raise LoraKitError(
                f"{self.name} has a vocabulary of {size:,} tokens, and the model has {targets.vocabulary_size:,}. Only "
                "a model's first adapter can resize it, and only under --parallel ddp or in one process. Load the "
                "model again with this adapter."
            )
        config, tensors, prefix = self._naming(adapters)
        layout = from_peft_config(config, targets, tensors, self.name, prefix)
        tensors = tensors if self.record else with_todays_axes(self.config, tensors, layout, targets, self.name)
        layout, tensors = self._with_copies(layout, dict(tensors), targets, read_base)
        places = layout.tensors(targets)
        if idle := [key for key in tensors if key not in places and _is_unused(key, targets)]:
            targets.warn_once(
                f"{self.name} has {name_some(idle, 2)}, for a part that this model does not run. It is left out."
            )
            tensors = {key: tensor for key, tensor in tensors.items() if key not in idle}
        self._check_tensors(tensors, places)
        if unknown := unknown_keys(config):
            targets.warn_once(
                f"The {CONFIG} of {self.name} has {name_some(unknown)}, which is ignored, as it is by PEFT."
            )
        if self.record and self.record.adapter:
            self._check_record(self.record.adapter, layout)
            layout = self.record.adapter
        elif config.get("ensure_weight_tying"):
            whole = layout.whole_parameters(targets)
            layout = _sharing(layout, ([name for name in names if name in whole] for names in targets.ties))
        layout.check(targets)
        if unscaled := [name for name, module in layout.modules.items() if not module.scaling]:
            is_all = len(unscaled) == len(layout.modules)
            targets.warn_once(
                f"In {self.name}, lora_alpha or alpha_pattern is 0 for "
                f"{'every module' if is_all else name_some(unscaled, 3)}, so the adapter's LoRA weights have no effect"
                f"{' there' * (not is_all)}, and cannot learn. Put the alpha that it was trained with in its {CONFIG}."
            )
        for first, *others in layout.shared:
            if odd := [key for key in others if not torch.equal(tensors[key], tensors[first])]:
                raise LoraKitError(f"In {self.name}, {first} and {odd[0]} are shared, yet differ. Restore the adapter.")
        return layout, tensors

    @functools.cached_property
    def plain_tensors(self) -> dict[str, Tensor]:
        """By the model's own names, without what wrappers added."""
        return without_wrappers(self.tensors, bool(self.record), self.name)

    def _naming(self, adapters: Adapters) -> Naming:
        """The first way to take its names that gives all its LoRA factors a place, or else the names as they are."""
        targets = adapters.targets
        if self.config.get("peft_type") == FULL:
            return Naming(self.config, self.plain_tensors)
        tensors = without_twins(self.plain_tensors, targets, self.name)
        for naming in () if self.record else namings(self.config, tensors, adapters.module):
            factors = {key for key in naming.tensors if ".lora_" in key and not _is_unused(key, targets)}
            layout = from_peft_config(naming.config, targets, naming.tensors, self.name, naming.prefix)
            if factors <= layout.tensors(targets).keys():
                return naming
        return Naming(self.config, tensors)

    def _with_copies(
        self, layout: AdapterLayout, tensors: dict[str, Tensor], targets: TargetMap, read_base: Callable[[str], Tensor]
    ) -> tuple[AdapterLayout, dict[str, Tensor]]:
        """PEFT may save base weights too, and loads them over the base's own. Keep those that change it."""
        whole, copies = layout.whole_parameters(targets), dict[tuple[str, ...], Tensor]()
        for key in [key for key in tensors if key not in whole and base_name(key, targets)]:
            names, copy = targets.tied_to(str(base_name(key, targets))), tensors.pop(key)
            if not torch.equal(copies.setdefault(names, copy), copy) and not copy.isnan().any():
                raise LoraKitError(
                    f"{self.name} holds different copies of {' and '.join(names)}, which this base ties together. "
                    "Load it on the untied base that it was trained on."
                )
        kept: list[list[str]] = []
        for names, copy in copies.items():
            used = [name for name in names if name not in whole]
            if used and (self.record or _differs(copy, resized(used[0], read_base(used[0]), targets))):
                kept.append(used)
                tensors |= {layout.copy_key(name, targets): copy for name in used}
        layout = layout.model_copy(update={"base_copies": tuple(name for names in kept for name in names)})
        if layout.base_copies and not self.record:
            targets.warn_once(
                f"{self.name} holds its own {name_some(layout.base_copies, 3)}, used in place of the base's. "
                "Further training leaves these weights as they are."
            )
        groups = [[layout.copy_key(name, targets) for name in names] for names in kept]
        for names in targets.ties:  # of tied rows, PEFT may save only the first
            modules = [name.removesuffix(".weight") for name in names]
            modules = [name for name in modules if name in layout.token_rows]
            keys = [
                layout.rows_key(name) for name in modules if layout.token_rows[name] == layout.token_rows[modules[0]]
            ]
            if saved := [tensors[key] for key in keys if key in tensors]:
                tensors = dict.fromkeys(keys, saved[0]) | tensors
                groups.append(keys)
        return _sharing(layout, groups), tensors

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

    def _check_record(self, recorded: AdapterLayout, configured: AdapterLayout) -> None:
        def agree(name: str) -> bool:
            ours, theirs = recorded.modules.get(name), configured.modules.get(name)
            if ours is None or theirs is None:
                return False
            same_size = (ours.shape, ours.rank, ours.alpha) == (theirs.shape, theirs.rank, theirs.alpha)
            return same_size and math.isclose(ours.scaling, theirs.scaling)

        odd = [name for name in recorded.modules | configured.modules if not agree(name)]
        odd += recorded.whole_modules.keys() ^ configured.whole_modules.keys()
        odd += set(recorded.base_copies) ^ set(configured.base_copies)
        odd += [
            flag for flag in ("rslora", "dora", "token_rows") if getattr(recorded, flag) != getattr(configured, flag)
        ]
        if odd:
            raise LoraKitError(
                f"In {self.name}, {CONFIG} and {RECORD} disagree on the modules, shapes, ranks or scaling of "
                f"{name_some(odd, 3)}. Restore the edited file or, if the change was meant, delete {RECORD}."
            )


def _is_unused(key: str, targets: TargetMap) -> bool:
    return (
        any(re.search(pattern, key) for pattern in targets.unused) and key.partition(".lora_")[0] not in targets.modules
    )


def _differs(copy: Tensor, base: Tensor) -> bool:
    """By more than the rounding of whichever is narrower. A base on the meta device shows only its shape."""
    narrow = min(base.dtype, copy.dtype, key=lambda dtype: dtype.itemsize)
    if base.shape != copy.shape or not copy.is_floating_point():
        return True
    return not (base.is_meta or torch.equal(base.to("cpu", narrow), copy.to(narrow)))


def _sharing(layout: AdapterLayout, groups: Iterable[Sequence[str]]) -> AdapterLayout:
    return layout.model_copy(update={"shared": (*layout.shared, *(tuple(keys) for keys in groups if len(keys) > 1))})
