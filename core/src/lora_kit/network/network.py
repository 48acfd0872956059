"""A base's module, and running a batch of segments through it up to its head."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations

from lora_kit.batch import Batch, KeyValueCache, Segment, pack, pattern_spans
from lora_kit.common import LoraKitError, WarnOnce, check_choice
from lora_kit.common.devices import favour_memory, to_device
from lora_kit.layers import elementwise
from lora_kit.layers.buckets import needs_shape_buckets, pad_to_buckets
from lora_kit.layers.kernels import Kernels
from lora_kit.layers.loss import chunk_rows
from lora_kit.layers.products import FEW_ROWS
from lora_kit.layers.projection import lean
from lora_kit.layers.stacking import Stack, stacking
from lora_kit.network import hook_defaults
from lora_kit.network.padding import group_by_budget, padded_inputs
from lora_kit.network.split_head import SplitHead
from lora_kit.network.targets import TargetMap
from lora_kit.network.tokens import Tokens
from lora_kit.plugin import InstalledBackbone, Loaded, MaskFormat, Pattern
from lora_kit.processes import gather
from lora_kit.processes.dims import ParallelDims
from lora_kit.settings import ModelSettings


class Network:
    def __init__(
        self, installed: InstalledBackbone, loaded: Loaded, settings: ModelSettings, warn_once: WarnOnce
    ) -> None:
        self.installed, self.loaded, self.backbone = installed, loaded, installed.backbone
        self.module = loaded.module.eval().requires_grad_(False)
        self.pattern: Pattern = "full" if settings.full_attention else self.backbone.pattern
        self.block_size = settings.block_size or loaded.block_size or self.backbone.block_size
        self._mask_format: MaskFormat = self.ask("mask_format", attention=loaded.attention) or "2d"
        check_choice(f"The mask format of the {self.backbone.name} backbone", self._mask_format, get_args(MaskFormat))
        self.is_packed = self._mask_format == "packed"
        self._takes_vectors = self.is_packed and getattr(self.module, "takes_vectors", True)
        self.supports_cache = self.is_packed or bool(loaded.packed_attention)
        self.targets = TargetMap(self.module, self.ask("lora_config"), self.backbone.defaults, warn_once)
        self.targets.is_quantized = bool(settings.quantize)
        self.targets.unused = loaded.fillable.unused if loaded.fillable else ()
        self.dims, self.kernels = ParallelDims.of(settings), Kernels()
        self._loaded_layers = self._layer_classes()
        self.dtype, self.width = self.weight_of(self.targets.embedding).dtype, self.targets[self.targets.head].shape[1]
        self._is_checkpointed, self.deals = False, 0
        self._split_head: SplitHead | None = None
        # While a pass runs: a block in which a part of it can run again.
        self.as_in_this_pass: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._to_head = self.ask("hidden_hook") or hook_defaults.capture_at_head(self.module, self.targets.head)

    @property
    def device(self) -> torch.device:
        return self.weight_of(self.targets.embedding).device

    @property
    def has_blocks(self) -> bool:
        return self.backbone.has_blocks and self.pattern != "full"

    @property
    def head_rows(self) -> int:
        """How many rows' logits to hold at once."""
        return chunk_rows(self.targets.vocabulary_size, self.device)

    @property
    def needs_shape_buckets(self) -> bool:
        return needs_shape_buckets(self.weight_of(self.targets.embedding))

    def ask(self, hook: str, **arguments: Any) -> Any:
        return self.installed.ask(hook, module=self.module, **arguments)

    def weight_of(self, table: str) -> Tensor:
        """Of the embedding or the head. Whatever an adapter wraps it in, its parameters come after the base's."""
        return next(self.module.get_submodule(table).parameters())

    def group(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        return group_by_budget(lengths, budget, self.is_packed)

    def deal(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """This process's passes of a step."""
        self.deals += 1
        return self.dims.passes(lengths, lambda own: self.group(own, budget))

    def segment(self, ids: ArrayLike, rows: ArrayLike | None, pattern: Pattern | None, source: Any) -> Segment:
        if (pattern := pattern or self.pattern) == "open-block":
            pattern = "full" if self.backbone.uses_mask else "causal"
        tokens = np.asarray(ids, dtype=np.int64)
        positions = np.arange(len(tokens))
        wanted = positions if rows is None else np.asarray(rows, dtype=np.int64)
        return Segment(tokens, positions, wanted, pattern_spans(pattern, len(tokens), self.block_size), source)

    def inputs(self, segments: Sequence[Segment], tokens: Tokens, cache: KeyValueCache | None) -> dict[str, Any]:
        if self.is_packed:
            return {"batch": tokens.packed(segments, cache, self.weight_of(self.targets.embedding))}
        if cache:
            raise LoraKitError(f"{self.backbone.name}'s module takes no cache. If it `supports_cache`, use `states`.")
        inputs = padded_inputs(segments, self._mask_format, self.backbone, tokens.tokenizer.pad_token_id, self.dtype)
        return {name: to_device(tensor, self.device) for name, tensor in inputs.items()}

    def run(self, segments: Sequence[Segment], tokens: Tokens, cache: KeyValueCache | None = None) -> Tensor:
        """The state that enters the head at every segment's rows, [rows, width]."""
        count, end_id = sum(len(segment.rows) for segment in segments), tokens.chat.end_id
        if not cache and not count:
            # Still a real pass, with a graph: processes that share a model must all run equally many.
            source = np.array([end_id]) if tokens.chat.has_encoder else None
            return self.run([self.segment([end_id], None, None, source)], tokens)[:0]
        if not self._takes_vectors and any(segment.vectors is not None for segment in segments):
            raise LoraKitError(
                f"The {self.backbone.name} backbone takes no `vectors`. Leave them out, or give it a packed model "
                "whose `embed` reads them."
            )
        path, stack = lean.get(), Stack.of(segments)
        if cache and self.loaded.packed_attention:
            batch = pack(segments, cache).to(self.device)
            if self.loaded.packed_states and path and not path.is_observed:
                return self.run_batch(batch, stack)
            with self._in_pass(stack, batch):
                states = self._to_head(input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False)
            return states[0, batch.to(states.device).rows]
        if self.is_packed and not (cache or stack or (path and path.is_mixed)) and self.needs_shape_buckets:
            segments = pad_to_buckets(segments, end_id)
        if self.is_packed:
            return self.run_batch(self.inputs(segments, tokens, cache)["batch"], stack)[:count]
        if stack:
            raise LoraKitError(f"{self.backbone.name} takes a stacked adapter only in a pass with a cache. Give one.")
        with elementwise.using(self.kernels.steps):
            states = self._to_head(**self.inputs(segments, tokens, cache))  # [batch, length, width]
        rows = np.concatenate([segment.rows + index * states.shape[1] for index, segment in enumerate(segments)])
        return states.flatten(0, 1)[to_device(rows, states.device)]

    def has_its_loaded_layers(self) -> bool:
        """`packed_states` does their work without calling them, and would miss one that a user has replaced."""
        return self._loaded_layers.items() <= self._layer_classes().items()

    def _layer_classes(self) -> dict[str, type]:
        """But for the projections and tables, which adapters wrap."""
        modules = self.module.named_modules() if self.loaded.packed_states else ()
        return {name: type_before_parametrizations(each) for name, each in modules if name not in self.targets.modules}

    def runs_batches(self, cache: KeyValueCache | None) -> bool:
        """Whether a lean pass is one call of `run_batch`."""
        return self.is_packed or bool(cache and self.loaded.packed_states)

    def run_batch(self, batch: Batch, stack: Stack | None = None) -> Tensor:
        """[rows, width]"""
        is_short = lean.get() and self.kernels.steps is elementwise.EAGER and len(batch.ids) <= FEW_ROWS
        with elementwise.using(elementwise.FEW_TOKENS if is_short else self.kernels.steps), self._in_pass(stack):
            if self.loaded.packed_states and not self.is_packed:
                return self.loaded.packed_states(batch)
            return self._to_head(batch=batch)

    @contextlib.contextmanager
    def _in_pass(self, stack: Stack | None, batch: Batch | None = None) -> Iterator[None]:
        """`batch` is for a module of a padded format to attend by."""
        attending = self.loaded.packed_attention
        before, self.as_in_this_pass = self.as_in_this_pass, functools.partial(self._in_pass, stack, batch)
        try:
            with stacking(stack), attending(batch) if attending and batch else contextlib.nullcontext():
                yield
        finally:
            self.as_in_this_pass = before

    def enable_checkpointing(self, options: Mapping[str, Any]) -> None:
        if not self._is_checkpointed and not self.ask("checkpointing", options=options):
            hook_defaults.checkpoint_blocks(self.module, self.targets.blocks, options)
        self._is_checkpointed = True
        favour_memory(self.device)

    def wrap_passes(self, wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> None:
        self._to_head = wrap(self._to_head)

    def split_head(self) -> None:
        head, mesh = self.module.get_submodule(self.targets.head), self.dims.mesh(self.device)["data"]
        self._split_head = self._split_head or SplitHead(head, mesh, self.head_rows)

    def sync_head(self, can_stay_split: bool) -> SplitHead | None:
        """The head if it is split. It becomes whole again if any process needs that."""
        if self._split_head and not all(gather(can_stay_split)):
            self._split_head.join()
            self._split_head = None
        return self._split_head
