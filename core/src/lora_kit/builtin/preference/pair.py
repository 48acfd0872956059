"""A trainable policy and a frozen reference, as two adapters on one base."""

import os
from typing import NamedTuple, Unpack

from lora_kit.commands import LoraKitError, Plan, log, split_options, takes
from lora_kit.keywords import PlanOptions
from lora_kit.model import Model

_ZERO_AT_FIRST = ("lora_B.weight", "lora_embedding_A")


class Pair(NamedTuple):
    """The names of the two adapters, for `model.using_adapter`."""

    policy: str
    reference: str


@takes(Plan)
def make_pair(
    model: Model,
    reference: str | os.PathLike[str] | None = None,
    *,
    policy_name: str = "policy",
    reference_name: str = "reference",
    **plan: Unpack[PlanOptions],
) -> Pair:
    """Make the active adapter the policy, and add a frozen reference: the given adapter, or a copy of the policy.

    A model with no active adapter gets a fresh policy, from `plan`. The policy is left active.
    """
    check_names(policy_name, reference_name)
    start, before = model.active_adapter, set(model.adapter_info)
    if start:
        split_options(plan, Plan)[0].refuse(
            "the policy starts from the active adapter, which keeps its own plan. Leave it out"
        )
    try:
        if start is None:
            model.add_adapter(policy_name, **plan)
        elif start != policy_name:
            model.copy_adapter(start, policy_name)
        if reference is None:
            model.copy_adapter(policy_name, reference_name)
        else:
            allowed = model.settings.allow_different_base
            model.load_adapter(reference, reference_name, trainable=False, allow_different_base=allowed)
    except BaseException:
        for name in model.adapter_info.keys() - before:
            model.remove_adapter(str(name))
        model.set_adapter(start)
        raise
    if start not in (None, policy_name):
        model.remove_adapter(str(start))
    for parameter in model.adapter_parameters(policy_name).values():
        parameter.requires_grad_()
    model.set_adapter(policy_name)
    factors = [tensor for key, tensor in model.adapter_tensors().items() if key.endswith(_ZERO_AT_FIRST)]
    has_effect = any(tensor.any() for tensor in factors) if factors else bool(start)  # whole weights do not show it
    if reference is None and not has_effect:
        log.warning("The policy is a fresh adapter, so the reference is the base model.")
    return Pair(policy_name, reference_name)


def check_names(policy_name: str, reference_name: str) -> None:
    if policy_name == reference_name:
        raise LoraKitError(f"The policy and the reference are both called '{policy_name}'. Give them different names.")
