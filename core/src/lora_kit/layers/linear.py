"""The linear layers that take the fast path."""

import torch
from torch import Tensor, nn

from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.norm import RMSNorm
from lora_kit.layers.projection import Projection, apply_projection, gated_mlp, lean
from lora_kit.layers.split import Split


class Linear(nn.Linear):
    """`nn.Linear`, without a bias by default, that `project` can fuse while it is frozen."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias)

    def projection(self) -> Projection | None:
        return frozen_projection(self)

    def forward(self, x: Tensor) -> Tensor:
        if (path := lean.get()) and (output := path.forward(self, x)) is not None:
            return output
        projection = self.projection()
        return super().forward(x) if projection is None else apply_projection(projection, x)


class NF4Linear(Linear):
    """A frozen linear layer whose weight is held in 4 bits."""

    def __init__(self, quantized: NF4Weight, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = quantized.shape
        self.quantized = quantized
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantised copy, for code such as DoRA's that needs the values."""
        if self.quantized.packed.is_meta:
            return torch.empty(self.quantized.shape, dtype=self.quantized.dtype, device="meta")
        return self.quantized.dequantize(self.quantized.dtype)


class SplitLinear(Linear):
    """One process's part of a frozen linear layer of `shape` [outputs, inputs]."""

    def __init__(self, shape: tuple[int, int], weight: nn.Parameter, bias: nn.Parameter | None, split: Split) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = shape
        self.weight, self.split = weight, split
        self.register_parameter("bias", bias)


def frozen_projection(layer: nn.Module) -> Projection | None:
    """What a plain linear layer computes, or None if it is another kind of layer or is being trained."""
    if not isinstance(layer, nn.Linear) or type(layer).forward not in (Linear.forward, nn.Linear.forward):
        return None
    weight = layer.quantized if isinstance(layer, NF4Linear) else layer.weight
    trained = weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    return None if trained else Projection(weight, layer.bias, split=getattr(layer, "split", None))


class GatedMLP(nn.Module):
    """A SiLU-gated MLP under Llama's names."""

    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def forward(self, x: Tensor, norm: RMSNorm | None = None) -> Tensor:
        """[tokens, width] -> [tokens, width], normalising first if given a norm."""
        return gated_mlp(x, self.gate_proj, self.up_proj, self.down_proj, norm)
