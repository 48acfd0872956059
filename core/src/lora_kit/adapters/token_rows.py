"""Adapters' own rows of a plain embedding or head. The table is never copied, and may be split over processes."""

from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.adapters.overlays import Changes


class TokenRows(Changes):
    """Corrects the layer's output at the tokens for which the active adapter has rows."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._place = (layer,)  # in a tuple, or it would become a submodule
        layer.token_rows = self
        self._hook = layer.register_forward_hook(self._correct)

    def uninstall(self) -> None:
        self._hook.remove()
        del self._place[0].token_rows

    def _correct(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self._active is None:
            return output
        change: Any = self.changes[self._active]
        (x,), rows = inputs, change.rows.to(output.dtype)  # [tokens with rows, width]
        if not isinstance(layer, nn.Embedding):  # states [..., width] -> logits [..., vocabulary]
            return output.index_copy(-1, change.ids, x @ rows.T)
        matches = x[..., None] == change.ids  # ids [...] -> [..., tokens with rows]
        # A product, since the gradient of a look-up is a scattered sum, which a GPU does not repeat exactly.
        return torch.where(matches.any(-1, keepdim=True), matches.to(rows.dtype) @ rows, output)
