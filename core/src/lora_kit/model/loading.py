"""From what a user names to a loaded model."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import torch

from lora_kit.adapters import AdapterRecord, Adapters, StoredAdapter, holds_adapter, read_record
from lora_kit.common import Inputs, LoraKitError, WarnOnce, absolute, log, ranks
from lora_kit.common.devices import (
    check_usable,
    choose_device,
    choose_device_map,
    choose_dtype,
    dtype_name,
    favour_memory,
    least_capable,
    product_dtype,
)
from lora_kit.data.attachments import Attachments
from lora_kit.data.chat import CHAT_OPTIONS
from lora_kit.keywords import LoadOptions
from lora_kit.layers import NF4Linear, NF4Weight, PackedModel
from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.kernels import kernels_type
from lora_kit.model.adapter_files import attach
from lora_kit.model.model import Model
from lora_kit.network.network import Network
from lora_kit.network.placement import plan_split
from lora_kit.network.resizing import resize_vocabulary
from lora_kit.network.tokens import Tokens, add_new_tokens, lacks_tokens
from lora_kit.parts import ModelParts, parts_of
from lora_kit.plugin import Backbone, InstalledBackbone, Loaded, LoadRequest, find_backbone
from lora_kit.plugin.choices import check_defaults
from lora_kit.plugin.registry import registry
from lora_kit.processes import collectives
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import ModelSettings, SourceSettings, split_options, takes
from lora_kit.sources import Source
from lora_kit.sources.folder import CONFIG, FolderSource, read_model_config
from lora_kit.sources.hub import Repository, locate, locate_tokenizer
from lora_kit.sources.identity import earlier_reading
from lora_kit.sources.source import check_sizes
from lora_kit.sources.tokenizer import stored_template

_META = torch.device("meta")
_BLOCK_USAGE = ("block_size", "full_attention")
_USAGE = ("mask_token", "add_tokens", "template", *CHAT_OPTIONS, *_BLOCK_USAGE)


@takes(ModelSettings)
def load(
    source: str | os.PathLike[str],
    backbone: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    merge: bool = False,
    dtype: Any = "auto",
    device: Any = "auto",
    device_map: Any = None,
    quantize: str | None = None,
    **options: Unpack[LoadOptions],
) -> Model:
    """Load a Hub id, a model folder or file, a backbone's default checkpoint, or an adapter folder with its base.

    `options` are the other model options of the command line, such as `revision` and `mask_token`.
    """
    named = {"backbone": backbone, "adapter": adapter, "dtype": dtype, "device": device, "device_map": device_map}
    (settings,) = split_options({**named, "quantize": quantize, **options}, ModelSettings)
    model_spec = resolve(source, settings)
    if merge and model_spec.adapter is None:
        raise LoraKitError(f"There is no adapter to merge into {source}. Give one as `adapter`.")
    model = model_spec.load()
    if merge:
        model.merge_adapter()
    return model


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model that is settled before its weights are read."""

    source: Source
    installed: InstalledBackbone
    settings: ModelSettings
    record: AdapterRecord | None  # of a merged model
    adapter: StoredAdapter | None
    warn_once: WarnOnce = field(default_factory=WarnOnce, compare=False)  # for all its models

    @functools.cached_property
    def device_map(self) -> Any:
        return choose_device_map(self.settings.device_map)

    @functools.cached_property
    def devices(self) -> list[torch.device]:
        spread = self.device_map.values() if isinstance(self.device_map, dict) else self.device_map
        return list(dict.fromkeys(spread or [choose_device(self.settings.device)]))

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.settings.dtype, self.devices[0], quantized=bool(self.settings.quantize))

    def inputs(self) -> dict[str, list[str]]:
        """The files and folders that it is read from, by what they are."""
        found = {
            "adapter": self.adapter and self.adapter.folder,
            "base model": self.source.folder or self.source.name,
        }
        return {what: [str(path)] for what, path in found.items() if path}

    def meta_model(self, adapter_name: str = "default") -> Model:
        """The model and its adapter on the meta device: enough to check data, plans and memory."""
        return self._build(_META, None, adapter_name)

    def load(self, adapter_name: str = "default") -> Model:
        if ranks.is_launched() and self.devices[0].type == "cuda":
            torch.cuda.set_device(self.devices[0])  # or every process would also take memory on the first
        is_emulated = product_dtype(torch.empty(0, dtype=self.dtype)) != self.dtype
        if self.settings.quantize or is_emulated or ParallelDims.of(self.settings).shards > 1:
            favour_memory(self.devices[0])  # each of those options is chosen to save memory
        for device in self.devices:
            check_usable(device)
        where = ", ".join(map(str, self.devices))
        log.info(f"Loading the weights onto {where} ...")
        network = parts_of(model := self._build(self.devices[0], self.device_map, adapter_name)).network
        precision = dtype_name(model.dtype) + (f" and {self.settings.quantize}" if self.settings.quantize else "")
        if (count := ranks.process_count()) > 1:
            where = f"{self.devices[0].type}, in {count} processes ({network.dims.mode})"
        network.kernels = kernels_type()(model, least_capable(self.devices))
        for stack in (each for each in model.module.modules() if isinstance(each, GroupedLinear)):
            stack.kernel = network.kernels.grouped
        kernels = ", ".join([f"{network.loaded.attention} attention", *network.kernels.names])
        log.info(
            f"Loaded {self.source.name} as {model.backbone.name} in {precision} on {where}, with {kernels}"
            + (f" and the adapter {self.adapter.name}." if self.adapter else ".")
        )
        return model

    def _build(self, device: torch.device, device_map: Any, adapter_name: str) -> Model:
        settings, name = self.settings, self.installed.backbone.name
        is_split = ParallelDims.of(settings).mode != "ddp"
        request = LoadRequest(
            source=self.source,
            dtype=self.dtype,
            device=_META if is_split else device,
            runs_on=device if is_split and device != _META else None,
            device_map=device_map,
            quantize=settings.quantize,
            attention=settings.attention,
            trust_remote_code=settings.trust_remote_code,
        )
        loaded = self.installed.ask("load", request=request)
        if not isinstance(loaded, Loaded):
            raise LoraKitError(
                f"The `load` hook of {self.installed.package} returned no Loaded for {name}. Upgrade it."
            )
        if device.type != "meta":
            _check_request_was_honoured(request, loaded, name)
        parts = self._assemble(loaded)
        fill = plan_split(parts.network, self.source.name) if is_split else None
        with collectives.sync_errors() if request.runs_on else contextlib.nullcontext():
            if fill and request.runs_on:
                fill(parts.checkpoint, parts.tokens, request.runs_on)
            if self.adapter:
                attach(parts, self.adapter, adapter_name, True, settings.allow_different_base)
            parts.tokens.check_rows(parts.tokens.vocabulary_size)
            if request.runs_on:
                collectives.gather(None)  # every machine has hashed the base
        return Model(parts)

    def _assemble(self, loaded: Loaded) -> ModelParts:
        source, settings, backbone, tokenizer = self.source, self.settings, self.installed.backbone, loaded.tokenizer
        _check_options(backbone, settings)
        network = Network(self.installed, loaded, settings, self.warn_once)
        if self.record and self.record.eos_token and not source.given_tokenizer:
            tokenizer.eos_token = self.record.eos_token
        new, input_only, files = add_new_tokens(tokenizer, backbone, source, settings)
        size, rows = max(new.values(), default=0) + 1, network.targets.vocabulary_size
        if size > rows + len(new):
            raise lacks_tokens(source)
        if size > rows:
            resize_vocabulary(network, size)
        network.targets.new_tokens, network.targets.input_only = new, input_only
        max_length = loaded.max_length or source.config.get("max_position_embeddings")
        tokens = Tokens(tokenizer, backbone, source, settings, max_length, self.warn_once, self._attachments(loaded))
        adapters = Adapters(network)
        tokens.fit_head(network.targets.vocabulary_size)
        tokens.files = files
        if self.record:
            adapters.describe(None, self.record, source.folder)
        return ModelParts(source, settings, network, tokens, adapters)

    def _attachments(self, loaded: Loaded) -> Attachments | None:
        options, plugins = self.settings.processor_options or {}, registry().plugins
        if isinstance(loaded.module, PackedModel) and not self.settings.legacy_reading:
            for plugin in plugins:
                if found := plugin.hooks.attachments(source=self.source, tokenizer=loaded.tokenizer, options=options):
                    return found
        if options:
            raise LoraKitError(
                f"--processor-options is for images, and no installed plugin reads them for {self.source.name}. "
                "Leave it out, or install plugin-images."
            )
        return None


def _check_options(backbone: Backbone, settings: ModelSettings) -> None:
    name = backbone.name
    if not backbone.has_blocks and (settings.block_size or (settings.full_attention and not backbone.is_diffusion)):
        raise LoraKitError(f"--block-size and --full-attention are for block-causal backbones, not {name}. Omit them.")
    if settings.full_attention and backbone.pattern == "open-block" and not backbone.uses_mask:
        raise LoraKitError(f"{name} tells noise from text by its attention, so it has no --full-attention. Omit it.")
    if settings.mask_token and not backbone.has_mask_token:
        raise LoraKitError(f"{name} is not a diffusion backbone with masks. Leave out --mask-token, or see --backbone.")


def _check_request_was_honoured(request: LoadRequest, loaded: Loaded, backbone: str) -> None:
    kinds = {type(module) for module in loaded.module.modules()}
    quantized = kinds & {NF4Linear, NF4Weight} or any("4bit" in kind.__name__ for kind in kinds)
    if request.quantize and not quantized:
        raise LoraKitError(f"The {backbone} backbone did not quantise the model. Leave out --quantize.")
    if request.attention not in ("auto", loaded.attention):
        raise LoraKitError(f"The {backbone} backbone does not offer --attention {request.attention}. Leave it out.")


class LazyModel:
    """A model that is loaded already, or anything that `load` takes, so that inputs can be checked before it loads."""

    def __init__(self, model: Model | str | os.PathLike[str], settings: SourceSettings) -> None:
        if isinstance(model, Model):
            settings.refuse("the model is loaded already. Pass it to `load`")
        self._model = model if isinstance(model, Model) else resolve(model, settings)

    @functools.cached_property
    def meta(self) -> Model:
        """On the meta device, unless it is loaded already: its structure, its tokenizer and its settings."""
        return self._model if isinstance(self._model, Model) else self._model.meta_model()

    @property
    def source(self) -> Source:
        return self._model.source

    @property
    def inputs(self) -> Inputs:
        """The files and folders that it is still to be read from, which no output may overlap."""
        return {} if isinstance(self._model, Model) else self._model.inputs()

    def load(self) -> Model:
        return self._model if isinstance(self._model, Model) else self._model.load()


def resolve(
    model: str | os.PathLike[str], chosen: SourceSettings, resumed_on: Callable[[], str | None] = lambda: None
) -> ModelSpec:
    """`resumed_on` gives the digest of the weights that a resumed run began on."""
    if not isinstance(model, str | os.PathLike):
        raise LoraKitError(
            f"A model's name or folder is needed here, not a {type(model).__name__}. For a loaded model, give the "
            "folder that `train` or `save_adapter` wrote."
        )
    settings = ModelSettings(**chosen.given())
    name, backbone = os.fspath(model), settings.backbone
    if settings.adapter and settings.no_adapter:
        raise LoraKitError("Give --adapter or --no-adapter, not both.")
    if backbone:
        find_backbone(backbone)
    if name in registry().claims and not Path(name).exists():
        backbone, name = backbone or name, _hub_default(name)
    place = _locate_model(name, settings.revision)
    inside = None
    if isinstance(place, Repository) and holds_adapter(place):
        is_only_adapter = not (place.folder / CONFIG).exists()
        if is_only_adapter or not (settings.adapter or settings.no_adapter):
            inside = StoredAdapter(place).ordinary()
        if inside and is_only_adapter:
            place = _locate_base(inside)
        elif inside:
            log.warning(f"{name} also holds an adapter, which is loaded. --no-adapter leaves it off.")
    adapter = StoredAdapter(locate(settings.adapter)).ordinary() if settings.adapter else inside
    if adapter:
        settings = settings.with_defaults(_supplied_by(adapter, place, settings))
    settings = settings.replace(**{name: absolute(value) for name, value in settings.supplied().items()})
    config = read_model_config(settings.config_file)
    source = FolderSource(place, config) if isinstance(place, Repository) else registry().open_file(place, config)
    if not isinstance(source.config.get("model_type", ""), str):
        raise LoraKitError(f"The config of {source.name} has a model_type that is not a name. Fix it.")
    check_sizes(source.config, source.name)
    if source.earlier_readings():
        base = adapter.record.base if adapter and adapter.record and not settings.no_adapter else None
        source = _as_trained_on(source, resumed_on() or (base.weights if base else None))
    source.given_tokenizer = locate_tokenizer(settings.tokenizer)
    own = read_record(source.folder) if source.folder else None
    own = own if own and own.adapter is None else None
    record = (adapter.record if adapter else None) or own
    if adapter and settings.add_tokens and not settings.no_adapter:
        _check_has_tokens(adapter, settings.add_tokens)
    backbone = backbone or (record.backbone if record else None)
    installed = find_backbone(backbone) if backbone else registry().detect(source.config, source.name)
    check_defaults(installed)
    if record:  # which may be of another backbone, with blocks or a mask that this one lacks
        lacking = _BLOCK_USAGE * (not installed.backbone.has_blocks)
        lacking += ("mask_token",) * (not installed.backbone.has_mask_token)
        usage = _recorded_usage(record, source, chosen, adapter)
        settings = settings.with_defaults({key: value for key, value in usage.items() if key not in lacking})
    return ModelSpec(source, installed, settings, own, None if settings.no_adapter else adapter)


def _check_has_tokens(adapter: StoredAdapter, tokens: tuple[str, ...]) -> None:
    if list(tokens) != (adapter.record.usage.get("add_tokens") if adapter.record else None):
        raise LoraKitError(
            f"{adapter.name} was not trained with these --add-tokens, and keeps its own. To add tokens, merge it and "
            "train a new adapter on the result."
        )


def _supplied_by(adapter: StoredAdapter, place: Repository | Path, settings: ModelSettings) -> dict[str, str]:
    """The --model-config and --tokenizer that it recorded. A tokenizer saved beside it comes first."""
    supplied = dict(adapter.record.base.supplied) if adapter.record and adapter.record.base else {}
    is_models_own = isinstance(place, Repository) and place.folder == adapter.folder
    if not adapter.has_tokenizer or is_models_own or settings.tokenizer:
        return supplied
    if settings.no_adapter:
        return {name: value for name, value in supplied.items() if name != "tokenizer"}
    if not (adapter.record and adapter.record.adapter and adapter.record.adapter.token_rows):  # new tokens need it
        log.info(f"Using the tokenizer saved with {adapter.name}. For the base's own, give the base as --tokenizer.")
    return supplied | {"tokenizer": str(adapter.folder)}


def _as_trained_on(source: Source, weights: str | None) -> Source:
    if weights is None or not (found := earlier_reading(source, weights)):
        return source
    log.warning(
        f"This adapter was trained on {source.name} as an earlier lora-kit read it, {found[0]}, so it is read that "
        "way again. That harms the base model: train a new adapter for better results."
    )
    return found[1]


def _recorded_usage(
    record: AdapterRecord, source: Source, chosen: SourceSettings, adapter: StoredAdapter | None
) -> dict[str, Any]:
    """A recorded template holds against that of a given tokenizer only if what is loaded was last trained on it."""
    usage = {key: record.usage[key] for key in _USAGE if key in record.usage}
    given = source.given_tokenizer
    if usage.get("template", "auto") == "auto" or "template" in chosen.given() or not given:
        return usage
    if stored_template(given if given.is_dir() else given.parent):
        if not record.adapter and (not record.training or (adapter and adapter.folder == given)):
            del usage["template"]
        elif chosen.tokenizer:
            log.warning(
                f"The chat template of {chosen.tokenizer} is not used, since the model was trained with --template "
                f"{usage['template']}. To use it, pass --template auto."
            )
    return usage


def _locate_model(name: str, revision: str | None) -> Repository | Path:
    path = Path(name).expanduser()
    if path.is_file() and revision:
        raise LoraKitError(f"--revision is for Hub ids, and {name} is a file. Leave it out.")
    return path.resolve() if path.is_file() else locate(name, revision)


def _hub_default(backbone: str) -> str:
    if hub_id := find_backbone(backbone).backbone.hub_id:
        return hub_id
    raise LoraKitError(f"The {backbone} backbone has no default checkpoint. Name a model, with --backbone {backbone}.")


def _locate_base(adapter: StoredAdapter) -> Repository | Path:
    base, revision = adapter.base
    advice = f"Give the base as MODEL, with --adapter {adapter.name}."
    if not base:
        raise LoraKitError(f"{adapter.name} is an adapter that names no base. {advice}")
    try:
        return _locate_model(base, revision)
    except LoraKitError as error:
        raise LoraKitError(f"The base that {adapter.name} names cannot be found. {error} {advice}") from error
