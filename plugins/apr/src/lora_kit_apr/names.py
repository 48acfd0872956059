"""The three styles of tensor name, turned into the Hub's."""

import re

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_GGUF_OUTER = {"token_embd.weight": EMBEDDING, "output_norm.weight": NORM, "output.weight": HEAD}
_GGUF_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def hub_name(name: str) -> str:
    """A name in no known style stays, so that loading reports it as surplus."""
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name)) and match[2] in _GGUF_BLOCK:
        return f"model.layers.{match[1]}.{_GGUF_BLOCK[match[2]]}.{match[3]}"
    return f"model.{name}" if name.startswith(("layers.", "embed_tokens.", "norm.")) else _GGUF_OUTER.get(name, name)
