"""DiffusionGemma's text model, under the Hub's tensor names.

Its encoder and decoder share their weights, so one pass runs both: the tokens of open blocks take the decoder's role.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_kit.layers import (
    Batch,
    FusedExperts,
    GatedMLP,
    Linear,
    PackedModel,
    Parts,
    RMSNorm,
    Rotary,
    bare_norm,
    project,
    to_device,
)
from lora_kit_diffusion_gemma.image_attention import ImageAttention
from lora_kit_diffusion_gemma.shape import GemmaShape


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def in_canvas(batch: Batch) -> Tensor:
    """[tokens, 1]: true for the tokens in the decoder's role, which are those that attend both ways."""
    if in_canvas not in batch.memo:
        flags = np.repeat([not span.causal for span in batch.spans], [len(span.queries) for span in batch.spans])
        batch.memo[in_canvas] = to_device(flags[:, None], batch.ids.device)
    return batch.memo[in_canvas]


@dataclass(frozen=True)
class ProportionalRotary(Rotary):
    """The whole head's frequencies, of which only the first `share` turn."""

    share: float

    def frequencies(self) -> Tensor:
        return super().frequencies() * (torch.arange(self.size // 2) < int(self.share * self.size // 2))


class Attention(nn.Module):
    """A full layer has its own head size, and takes its values from the key projection."""

    def __init__(self, shape: GemmaShape, is_full: bool) -> None:
        super().__init__()
        key_heads = shape.full_key_heads if is_full else shape.key_heads
        self.head_size = size = shape.full_head_size if is_full else shape.head_size
        self.q_proj = Linear(shape.width, shape.heads * size)
        self.k_proj = Linear(shape.width, key_heads * size)
        self.v_proj = None if is_full else Linear(shape.width, key_heads * size)
        self.o_proj = Linear(shape.heads * size, shape.width)
        self.q_norm, self.k_norm = RMSNorm(size, shape.norm_eps), RMSNorm(size, shape.norm_eps)
        partial = ProportionalRotary(size, shape.full_rope_theta, shape.full_rotary_share)
        self.rotary = partial if is_full else Rotary(size, shape.rope_theta)
        self.attend = ImageAttention(None if is_full else shape.window)

    def forward(self, x: Tensor, norm: RMSNorm, batch: Batch, rows: Tensor | None) -> Tensor:
        projected = project(x, self.q_proj, self.k_proj, *([] if self.v_proj is None else [self.v_proj]), norm=norm)
        heads = [part.unflatten(1, (-1, self.head_size)) for part in projected]  # [tokens, heads, size]
        query, key = self.rotary(self.q_norm(heads[0]), batch), self.rotary(self.k_norm(heads[1]), batch)
        mixed = self.attend(query, key, bare_norm(heads[-1], norm.eps), batch)
        return self.o_proj(mixed if rows is None else mixed[rows])


class GeluMLP(GatedMLP):
    def forward(self, x: Tensor, norm: RMSNorm | None = None) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj, norm=norm)
        return self.down_proj(gelu(gate) * up)


class Router(nn.Module):
    def __init__(self, shape: GemmaShape) -> None:
        super().__init__()
        self.shape = shape
        self.proj = nn.Linear(shape.width, shape.experts, bias=False)  # not `Linear`, so never quantised
        self.scale = nn.Parameter(torch.ones(shape.width))
        self.per_expert_scale = nn.Parameter(torch.ones(shape.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [tokens, width] -> experts and their weights, each [tokens, experts per token]"""
        scores = self.proj(bare_norm(x, self.shape.norm_eps) * self.scale * self.shape.width**-0.5)
        best, chosen = scores.float().topk(self.shape.experts_per_token, sorted=False)
        return chosen, best.softmax(-1) * self.per_expert_scale[chosen]


class LayerScalar(nn.Module):
    """Scales a layer's output. It is all that the two roles do not share."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_scalar = nn.Buffer(torch.ones(1))

    def get_scalar(self) -> Tensor:
        return self.layer_scalar


class Block(LayerScalar):
    def __init__(self, shape: GemmaShape, layer: int, encoder_scalar: Callable[[], Tensor]) -> None:
        super().__init__()
        self.encoder_scalar = encoder_scalar
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape, layer in shape.full_layers)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.pre_feedforward_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = GeluMLP(shape.width, shape.inner)
        self.post_feedforward_layernorm_1 = RMSNorm(shape.width, shape.norm_eps)
        self.router = Router(shape)
        self.pre_feedforward_layernorm_2 = RMSNorm(shape.width, shape.norm_eps)
        self.experts = FusedExperts(shape.experts, shape.experts_per_token, shape.width, shape.expert_inner, gelu)
        self.post_feedforward_layernorm_2 = RMSNorm(shape.width, shape.norm_eps)
        self.post_feedforward_layernorm = RMSNorm(shape.width, shape.norm_eps)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """[tokens, width] -> [tokens or rows, width]"""
        scalars = torch.where(in_canvas(batch), self.layer_scalar, self.encoder_scalar().to(x.device))  # [tokens, 1]
        attended = self.post_attention_layernorm(self.self_attn(x, self.input_layernorm, batch, rows))
        x, scalars = (x + attended, scalars) if rows is None else (x[rows] + attended, scalars[rows])
        dense = self.post_feedforward_layernorm_1(self.mlp(x, self.pre_feedforward_layernorm))
        routed = self.post_feedforward_layernorm_2(self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x)))
        return (x + self.post_feedforward_layernorm(dense + routed)) * scalars.to(x.dtype)


class SelfConditioning(GeluMLP):
    def __init__(self, shape: GemmaShape) -> None:
        super().__init__(shape.width, shape.inner)
        self.pre_norm = RMSNorm(shape.width, shape.norm_eps)


class DiffusionGemma(PackedModel):
    shape: GemmaShape

    def __init__(self, shape: GemmaShape) -> None:
        super().__init__(shape)
        scalars = [LayerScalar() for _ in range(shape.layers)]
        blocks = (Block(shape, layer, own.get_scalar) for layer, own in enumerate(scalars))
        decoder: dict[str, nn.Module] = {
            "embed_tokens": nn.Embedding(shape.vocabulary, shape.width),
            "self_conditioning": SelfConditioning(shape),
            "layers": nn.ModuleList(blocks),
            "norm": RMSNorm(shape.width, shape.norm_eps),
        }
        # Not a ModuleList, which core would take for a second stack of blocks.
        encoder = nn.ModuleDict({"layers": nn.ModuleDict({str(layer): own for layer, own in enumerate(scalars)})})
        self.model = nn.ModuleDict(
            {"encoder": nn.ModuleDict({"language_model": encoder}), "decoder": nn.ModuleDict(decoder)}
        )
        self.lm_head = Linear(shape.width, shape.vocabulary)

    def parts(self) -> Parts:
        embedding, blocks, norm = (
            self.get_submodule(f"model.decoder.{name}") for name in ("embed_tokens", "layers", "norm")
        )
        return Parts(embedding, blocks, norm, self.lm_head)

    def embed(self, batch: Batch) -> Tensor:
        """A canvas token also takes its `vectors`: the embedding of what the last pass predicted for it."""
        x = super().embed(batch)
        scale = torch.tensor(self.shape.width**0.5, dtype=x.dtype)  # rounded, as it was in training
        x = canvas = x * scale
        conditioning: Any = self.get_submodule("model.decoder.self_conditioning")
        if batch.vectors is not None:  # else they are zeros, and so is what they add
            vectors = (batch.vectors * scale).to(conditioning.pre_norm.weight.device)
            canvas = x + conditioning(vectors, conditioning.pre_norm).to(x.device)
        return torch.where(in_canvas(batch), bare_norm(canvas, self.shape.norm_eps), x)

    def forward(self, batch: Batch) -> Tensor:
        return self.shape.capped(super().forward(batch))
