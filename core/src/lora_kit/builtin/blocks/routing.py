"""A mixture of experts that routes by softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.layers import Experts, RMSNorm


class _Router(nn.Module):
    """Not a linear layer, so that it is neither quantised nor adapted."""

    def __init__(self, experts: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, width))

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, width] -> float32 probabilities [tokens, experts]"""
        return F.linear(x.float(), self.weight.float()).softmax(-1)


class SoftmaxMixture(nn.Module):
    """Takes the place of a `LlamaBlock`'s MLP. Each token's most probable experts are weighed by their probabilities,
    which `rescale` makes sum to 1.
    """

    def __init__(self, count: int, per_token: int, width: int, inner: int, *, rescale: bool) -> None:
        super().__init__()
        self.rescale = rescale
        self.gate = _Router(count, width)
        self.experts = Experts(count, per_token, width, inner)

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """[tokens, width] -> [tokens, width]"""
        x = norm(x)
        weights, chosen = self.gate(x).topk(self.experts.per_token, sorted=False)  # [tokens, per token]
        return self.experts(x, chosen, weights / weights.sum(-1, keepdim=True) if self.rescale else weights)
