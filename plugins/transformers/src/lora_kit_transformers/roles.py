"""The roles of projections, by the names that transformers' architectures give them."""

import re

from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from lora_kit.plugin import Backbone, LoraTargets

_CROSS = r"(EncDecAttention|encoder_attn|cross_attn|crossattention)(\.self)?\."
_ATTENTION = r"(attn|attention|self_attn|self_attention|SelfAttention)\."
ROLES: dict[str, str | tuple[str, ...]] = {
    _CROSS + "(q|q_proj|query)": "cross_query",
    _CROSS + "(k|k_proj|key)": "cross_key",
    _CROSS + "(v|v_proj|value)": "cross_value",
    _CROSS + r"(o|o_proj|out_proj|output\.dense)": "cross_output",
    "q|q_proj|q_lin|query|query_proj": "query",
    "k|k_proj|k_lin|key|key_proj": "key",
    "v|v_proj|v_lin|value|value_proj": "value",
    "c_attn|Wqkv|qkv_proj|query_key_value": ("query", "key", "value"),
    _ATTENTION + r"(o|o_proj|out_proj|out_lin|c_proj|Wo|dense|output\.dense)": "output",
    "gate_up_proj|Wi": ("gate", "up"),
    "gate_proj|wi_0": "gate",
    r"up_proj|wi|wi_1|fc1|fc_in|c_fc|lin1|dense_h_to_4h|intermediate\.dense": "up",
    r"down_proj|wo|Wo|fc2|fc_out|c_proj|lin2|dense_4h_to_h|output\.dense": "down",
}
_TASKS = {"causal-lm": "CAUSAL_LM", "seq2seq-lm": "SEQ_2_SEQ_LM"}


def lora_targets(backbone: Backbone, module: nn.Module) -> LoraTargets:
    """By default, every projection inside a block, but no router."""
    names = [
        name
        for name, child in module.named_modules()
        if isinstance(child, nn.Linear | Conv1D)
        and re.search(r"\.\d+\.", name)
        and not name.endswith((".gate", "router"))
    ]
    config = LoraConfig(r=16, lora_alpha=32, target_modules=names, task_type=_TASKS.get(backbone.name))
    return LoraTargets(config=config, roles=ROLES)
