"""Toy models whose structure matters to adapters: experts that transformers fuses, and a head of its own."""

import torch
import transformers

from support import base, perturb

_SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
_OWN = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 16, "mlp_only_layers": [0], "head_dim": 8},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3, "head_dim": 8},  # whose stacks are [experts, inputs, outputs]
    "phi": {},  # whose head has a bias
}


def write_variant(name, folder):
    torch.manual_seed(0)
    ids = {"vocab_size": 320, "bos_token_id": 300, "eos_token_id": 301, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        name, **ids, **_SIZES, **_OWN[name], num_key_value_heads=2, num_experts_per_tok=2
    )
    module = transformers.AutoModelForCausalLM.from_config(config)
    perturb(module.parameters())
    module.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(base("llada2")).save_pretrained(folder)
    return folder
