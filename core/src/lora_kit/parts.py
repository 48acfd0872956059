"""What a `Model` is made of, for the layers below it and for the rest of the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.adapters import AdapterInfo, Adapters
from lora_kit.batch import KeyValueCache, Segment
from lora_kit.data.examples import Encoder
from lora_kit.data.legacy import LegacyEncoder
from lora_kit.layers.weights import stored_name
from lora_kit.network.network import Network
from lora_kit.network.resizing import ResizedSource
from lora_kit.network.tokens import Tokens
from lora_kit.plugin import Backbone, Pattern
from lora_kit.settings import DataSettings, ModelSettings
from lora_kit.sources import Source


@dataclass
class ModelParts:
    source: Source
    settings: ModelSettings
    network: Network
    tokens: Tokens
    adapters: Adapters

    @property
    def checkpoint(self) -> Source:
        """With a row for each of the model's tokens."""
        targets = self.network.targets
        return ResizedSource(self.source, self.network.module, targets) if targets.is_resized else self.source

    def base_tensor(self, parameter: str) -> Tensor:
        """All of it. It comes from the checkpoint if this process holds only a part."""
        network = self.network
        if parameter not in network.targets.split or network.device.type == "meta":
            return self.adapters.base_tensor(parameter)
        names = (stored_name(network.module, self.source, alias) for alias in network.targets.tied_to(parameter))
        return self.checkpoint.read(next(filter(None, names)))

    def encoder(self, settings: DataSettings) -> Encoder:
        network, tokens, backbone = self.network, self.tokens, self.network.backbone
        limit = min(settings.max_length, tokens.max_length or settings.max_length)
        size, is_causal = network.block_size if network.has_blocks else None, network.pattern == "causal"
        kind = LegacyEncoder if self.settings.legacy_reading else Encoder
        return kind(
            tokens.chat,
            is_causal,
            size,
            backbone.is_diffusion and (backbone.fills_last_block or not network.has_blocks),
            tokens.mask_id,
            limit,
            settings,
            backbone.blocks_from_answer,
        )


class DecodingModel(Protocol):
    """`lora_kit.Model` is one, and documents these members."""

    source: Source
    backbone: Backbone
    device: torch.device
    pattern: Pattern
    block_size: int
    mask_id: int | None
    max_length: int | None
    supports_cache: bool
    stop_ids: frozenset[int]
    allowed_tokens: Tensor
    adapter_info: dict[str | None, AdapterInfo]

    def segment(self, ids: ArrayLike, rows: ArrayLike | None = None, *, source: ArrayLike | None = None) -> Segment: ...
    def states(self, segments: Sequence[Segment], cache: KeyValueCache | None = None) -> Tensor: ...
    def head(self, states: Tensor) -> Tensor: ...
    def soft_embeddings(self, probabilities: Tensor) -> Tensor: ...
    def stack_adapter(self, source: str) -> str: ...


def parts_of(model: Any) -> ModelParts:
    """Where a public function turns the user's `Model` into what the kernel works on."""
    return model._parts  # noqa: SLF001
