"""Every backbone and decoder, and the means to make a toy model want a text."""

from lora_kit import Engine
from lora_kit.decoding import Decoder

_RESTRICT = Decoder._restrict
# The toy, and the options for loading it and for decoding.
WAYS = {
    "dream": ("dream", {}, {}),
    "dream, cached blocks": ("dream", {}, {"cache": "dual", "block_length": 8}),
    "llada, guided": ("llada", {}, {"guidance": 0.5, "order": "random"}),
    "llada15": ("llada", {"backbone": "llada15"}, {}),
    "llada_moe": ("llada_moe", {}, {"cache": "prefix", "block_length": 16, "confidence": "entropy"}),
    "llada2": ("llada2", {}, {"confidence": "margin"}),
    "llada2, editing": ("llada2", {}, {"decoder": "editing", "threshold": 0.005, "editing_threshold": 0.01}),
    "llada22, editing": ("llada22", {}, {"decoder": "levenshtein", "max_post_steps": 2}),
    "a2d": ("a2d_qwen3", {"backbone": "a2d"}, {}),
    "a2d-block": ("a2d_qwen3", {"backbone": "a2d-block"}, {}),
    "fast-dllm": ("fast_dllm", {}, {}),
    "sdar": ("sdar", {}, {}),
    "sdar_moe": ("sdar_moe", {}, {}),
    "nemotron": ("nemotron", {}, {}),
    "nemotron, self-speculation": ("nemotron", {}, {"decoder": "self-speculation", "block_length": 4}),
    "diffusion-gemma": ("diffusion-gemma", {}, {"steps": 2, "block_length": 16}),
    "diffusion": ("llama", {"backbone": "diffusion"}, {}),
    "block-diffusion": ("llama", {"backbone": "block-diffusion"}, {}),
    "causal-diffusion": ("llama", {"backbone": "causal-diffusion"}, {}),
    "masked-lm": ("bert", {}, {}),
    "causal-lm": ("llama", {}, {}),
    "causal-lm, transformers' cache": ("gemma2", {}, {}),
    "causal-lm, drafted": ("llama", {}, {"drafter": "lookup", "draft_cost": 0.002}),
    "seq2seq": ("t5", {}, {}),
}


def run(model, requests):
    engine = Engine(model)
    made = [engine.add(f"Question {number}", **options) for number, options in enumerate(requests)]
    list(engine.run())
    assert [each.error for each in made] == [None] * len(made)
    return made


def prefer(monkeypatch, model, text, after_end=None):
    """Under a constraint, the model is now sure of this text, of an end token, and then of more of those."""
    ids = [*model.chat.vocabulary.encode(text), model.chat.turn_end_id]

    def boosted(decoder, logits, draws):
        for row, place in enumerate(place for gaps in decoder.gaps() for place in gaps.places):
            logits[row, ids[place] if place < len(ids) else after_end or ids[-1]] += 40
        return _RESTRICT(decoder, logits, draws)

    monkeypatch.setattr(Decoder, "_restrict", boosted)
