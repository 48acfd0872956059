"""Small random models in transformers' own architectures."""

import json

import tokenizers
import torch
import transformers

from support import base

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_BART = {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in (("layers", 2), ("ffn_dim", 64), ("attention_heads", 4))
}
TOYS = {
    "llama": ("CausalLM", {**_SIZES, "num_key_value_heads": 2, "tie_word_embeddings": True}),
    **dict.fromkeys(
        ("mistral", "qwen2", "qwen3", "gemma", "olmo2"),
        ("CausalLM", {**_SIZES, "head_dim": 16, "num_key_value_heads": 2}),
    ),
    "gemma3_text": (
        "CausalLM",
        {
            **_SIZES,
            "head_dim": 16,
            "num_key_value_heads": 2,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "bert": ("MaskedLM", _SIZES),
    "gpt2": ("CausalLM", {"n_embd": 64, "n_layer": 2, "n_head": 4}),
    "gemma2": ("CausalLM", {**_SIZES, "head_dim": 16, "num_key_value_heads": 2, "final_logit_softcapping": 2.0}),
    "roberta": ("MaskedLM", _SIZES),
    "modernbert": ("MaskedLM", {**_SIZES, "local_attention": 16, "cls_token_id": 300, "sep_token_id": 301}),
    "t5": (
        "Seq2SeqLM",
        {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 300},
    ),
    "bart": ("Seq2SeqLM", {"d_model": 64, **_BART, "decoder_start_token_id": 300}),
}


def auto_class(name):
    return getattr(transformers, f"AutoModelFor{TOYS[name][0]}")


def write_toy(name, folder):
    torch.manual_seed(0)
    ids = {"bos_token_id": 300, "eos_token_id": 301, "pad_token_id": 1}
    module = auto_class(name).from_config(
        transformers.AutoConfig.for_model(name, vocab_size=320, **ids, **TOYS[name][1])
    )
    with torch.no_grad():
        for tensor in module.state_dict().values():
            tensor.add_(0.05 * torch.randn_like(tensor))
    module.save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base("llada2"))
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def write_unmasked(toy, folder, has_spare_rows):
    """The toy with a tokenizer of 303 tokens, none of them a mask."""
    module = transformers.AutoModelForCausalLM.from_pretrained(toy)
    module.resize_token_embeddings(320 if has_spare_rows else 303)
    module.save_pretrained(folder)
    stored = json.loads((toy / "tokenizer.json").read_text().replace("<|mask|>", "<|other|>"))
    stored["added_tokens"] = [token for token in stored["added_tokens"] if token["id"] < 303]
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)
    return folder


def stock_logits(module, sequences):
    """From transformers' or PEFT's own forward pass, one sequence at a time."""
    inputs = ("input_ids", "decoder_input_ids") if module.config.is_encoder_decoder else ("input_ids",)
    with torch.no_grad():
        return torch.cat([module.eval()(**dict.fromkeys(inputs, torch.tensor([ids]))).logits[0] for ids in sequences])
