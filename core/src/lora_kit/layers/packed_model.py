"""The base class of models on the fast path."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from lora_kit.batch import Batch
from lora_kit.common import write_json
from lora_kit.common.devices import dtype_name, to_device
from lora_kit.sources.folder import CONFIG


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The numbers that define a pre-norm transformer. A family adds its own in a subclass.

    They are part of a base's identity, so they hold everything in the config that changes the maths. Adapters store
    them by name: a field that is renamed is no longer checked.
    """

    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    norm_eps: float
    rope_theta: float
    tied_head: bool


class Parts(NamedTuple):
    """A model's pieces in the order that they run, whatever the checkpoint calls them."""

    embedding: nn.Module
    blocks: nn.Module  # a list of them
    norm: nn.Module
    head: nn.Module


class PackedModel(PreTrainedModel):
    """Subclasses build their modules under the checkpoint's names, and say in `parts` which is which.

    A block is called as `block(x, batch, rows)` on x [tokens, width]. In the last block `rows` is a tensor, and the
    block returns those rows only: it may drop the others as soon as attention is done. Elsewhere it is None.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(PreTrainedConfig(tie_word_embeddings=shape.tied_head, checkpoint_config={}))
        self.shape = shape
        self._checkpoint_options: Mapping[str, Any] | None = None

    def parts(self) -> Parts:
        raise NotImplementedError

    def get_input_embeddings(self) -> nn.Module:
        return self.parts().embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.parts().head

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in transformers, with the config.json of the checkpoint that this was loaded from."""
        embedding, _, _, head = self.parts()
        self.config.tie_word_embeddings = tied = head.weight is embedding.weight  # a merge can untie them
        names = {module: f"{name}.weight" for name, module in self.named_modules()}
        self._tied_weights_keys = {names[head]: names[embedding]} if tied else None
        super().save_pretrained(save_directory, *args, **kwargs)
        own = self.config.checkpoint_config
        changes = dict.fromkeys(own.keys() & {"dtype", "torch_dtype"}, dtype_name(self.dtype))
        untied = {} if tied == self.shape.tied_head else {"tie_word_embeddings": tied}
        write_json(Path(save_directory) / CONFIG, {**own, **changes, **untied})

    def checkpoint_blocks(self, options: Mapping[str, Any]) -> bool:
        """Recompute each block in the backward pass. The answer to the `checkpointing` hook."""
        self._checkpoint_options = options
        return True

    @functools.cached_property
    def takes_vectors(self) -> bool:
        """Segments with `vectors` are refused unless it does. Set it to False if your own `embed` ignores them."""
        return type(self).embed is not PackedModel.embed

    def embed(self, batch: Batch) -> Tensor:
        """The first block's input, [tokens, width]. A model that takes `batch.vectors` overrides this."""
        return self.parts().embedding(batch.ids)

    def hidden_states(self, batch: Batch) -> Tensor:
        """The state after the final norm at the batch's rows, [rows, width]. The answer to `hidden_hook`."""
        embedding, stack, norm, _ = self.parts()
        blocks = list(stack.children())
        x = self.embed(batch.to(_device(embedding)))  # [tokens, width]
        if batch.attached:
            x = x.index_copy(0, to_device(batch.attached.rows, x.device), batch.attached.vectors.to(x))
        for block in blocks:
            here = batch.to(_device(block))
            arguments = x.to(here.ids.device), here, here.rows if block is blocks[-1] else None
            recompute = self._checkpoint_options if torch.is_grad_enabled() else None
            x = block(*arguments) if recompute is None else checkpoint(block, *arguments, **recompute)
        return norm(x.to(_device(norm)))

    def forward(self, batch: Batch) -> Tensor:
        """Logits at the batch's rows, [rows, vocabulary]."""
        head = self.parts().head
        return head(self.hidden_states(batch).to(_device(head)))


def _device(module: nn.Module) -> Any:
    return next(module.parameters()).device
