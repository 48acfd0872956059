"""The usual recipe: transformers' layers with a 4D mask, stock PEFT, padded batches, logits everywhere, autocast."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, rotate_half

from lora_kit.objectives import Example

Noise = tuple[Any, float]  # an example's mask and noise level


def _mlp(config: Any, inner: int) -> nn.Module:
    return Qwen2MLP(SimpleNamespace(hidden_size=config.hidden_size, intermediate_size=inner, hidden_act="silu"))


class Mixture(nn.Module):
    """A module for each expert, whose tokens a boolean mask selects."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.gate.register_buffer("expert_bias", torch.zeros(config.num_experts))
        self.experts = nn.ModuleList(_mlp(config, config.moe_intermediate_size) for _ in range(config.num_experts))
        self.shared_experts = _mlp(config, config.moe_intermediate_size * config.num_shared_experts)

    def forward(self, states: Tensor) -> Tensor:
        config, x = self.config, states.flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x.float(), self.gate.weight.float()).sigmoid()
        ranks = (scores + self.gate.expert_bias).view(len(x), config.n_group, -1)
        groups = ranks.topk(2).values.sum(-1).topk(config.topk_group).indices
        allowed = F.one_hot(groups, config.n_group).sum(1).bool()[..., None]
        chosen = ranks.masked_fill(~allowed, -torch.inf).flatten(1).topk(config.num_experts_per_tok).indices
        weights = F.normalize(scores.gather(1, chosen), p=1, dim=1) * config.routed_scaling_factor
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            if len(tokens):
                output.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x.dtype))
        return output.view_as(states) + self.shared_experts(states)


class Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config = config
        width, size, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.attention = nn.ModuleDict(
            {
                "query_key_value": nn.Linear(width, sum(self.heads) * size, bias=False),
                "query_layernorm": nn.RMSNorm(size, eps),
                "key_layernorm": nn.RMSNorm(size, eps),
                "dense": nn.Linear(self.heads[0] * size, width, bias=False),
            }
        )
        self.mlp = _mlp(config, config.intermediate_size) if layer < config.first_k_dense_replace else Mixture(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            turned, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
            return torch.cat([turned * cos + rotate_half(turned) * sin, rest], -1)

        parts = self.attention
        fused = parts["query_key_value"](self.input_layernorm(x)).unflatten(2, (-1, self.config.head_dim))
        query, key, value = fused.transpose(1, 2).split(self.heads, 1)
        query, key = rotate(parts["query_layernorm"](query)), rotate(parts["key_layernorm"](key))
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, enable_gqa=True)
        x = x + parts["dense"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


class LLaDA2(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.sizes = config
        self.model: Any = nn.Module()
        self.model.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.model.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor) -> Any:
        x, size = self.model.word_embeddings(input_ids), self.sizes.rotary_dim
        angles = position_ids[:, None] / self.sizes.rope_theta ** (torch.arange(0, size, 2, device=x.device) / size)
        cos, sin = angles.repeat(1, 2).cos().to(x.dtype), angles.repeat(1, 2).sin().to(x.dtype)
        for block in self.model.layers:
            x = block(x, cos, sin, attention_mask)
        return SimpleNamespace(logits=self.lm_head(self.model.norm(x)))


class Baseline:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device, checkpointing: bool = False) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.dtype, self.device, self.blocks = dtype, device, config["model_type"] != "Dream"
        self.mask_id = config.get("mask_token_id", 302)
        state = {
            key: t.to(device, dtype, copy=True)
            for file in folder.glob("*.safetensors")
            for key, t in load_file(file).items()
        }
        if self.blocks:
            with torch.device("meta"):
                module = LLaDA2(SimpleNamespace(**config))
            module.load_state_dict(state, assign=True)
            targets = r".*\.(query_key_value|dense|(mlp|shared_experts)\.(gate|up|down)_proj)"
        else:
            qwen = transformers.Qwen2Config(**{k: v for k, v in config.items() if k not in ("model_type", "auto_map")})
            module = transformers.Qwen2ForCausalLM.from_pretrained(None, config=qwen, state_dict=state, dtype=dtype).to(
                device
            )
            module.config.use_cache, targets = False, r".*_proj"
            if checkpointing:
                module.gradient_checkpointing_enable({"use_reentrant": False})
        self.module = peft.get_peft_model(module, peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets)).train()
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-4, weight_decay=0, fused=True)

    def step(self, examples: Sequence[Example], noise: Sequence[Noise]) -> float:
        def padded(rows: list[Any]) -> Tensor:
            return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True).to(self.device)

        clean, masked = padded([e.ids for e in examples]), padded([mask for mask, _ in noise])
        real, length = padded([[True] * len(e) for e in examples]), clean.shape[1]
        noisy = clean.masked_fill(masked, self.mask_id)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.blocks:
                positions = torch.arange(length, device=self.device).repeat(2)
                block, is_noisy = positions // 32, torch.arange(2 * length, device=self.device) < length
                seen = ((block[:, None] > block) & ~is_noisy) | (
                    (block[:, None] == block) & (is_noisy[:, None] == is_noisy)
                )
                logits = self.module(torch.cat([noisy, clean], 1), seen[None, None], positions).logits[:, :length]
            else:
                logits = self.module(
                    input_ids=noisy, attention_mask=real[:, None, None].expand(-1, 1, length, -1)
                ).logits
                logits = torch.cat([logits[:, :1], logits[:, :-1]], 1)
            losses = F.cross_entropy(logits.flatten(0, 1), clean.flatten(), reduction="none").view_as(clean)
        levels = torch.tensor([level for _, level in noise], device=self.device)[:, None]
        loss = (losses * masked / levels).sum() / sum(int(e.answer.sum()) for e in examples)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
