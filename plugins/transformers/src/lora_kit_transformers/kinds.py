"""Which of the three backbones a config is for."""

from collections.abc import Mapping
from typing import Any

AUTO_CLASSES = {
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "masked-lm": "AutoModelForMaskedLM",
    "causal-lm": "AutoModelForCausalLM",
}
# Their language models are causal, and run on core's layers, since only those take images.
WITH_VISION = ("idefics3", "smolvlm")


def is_kind(name: str, config: Mapping[str, Any]) -> bool:
    """Many types load as several kinds. The config's own architecture decides, then the order above."""
    from transformers.models.auto import modeling_auto

    tables = {
        "seq2seq-lm": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    }
    model_type = config.get("model_type")
    if model_type in WITH_VISION:
        return name == "causal-lm"
    built_in = [kind for kind, table in tables.items() if model_type in table]
    declared = [kind for kind in built_in if tables[kind][model_type] in (config.get("architectures") or ())]
    downloaded = [kind for kind, auto in AUTO_CLASSES.items() if auto in (config.get("auto_map") or ())]
    return (declared or built_in or downloaded)[:1] == [name]
