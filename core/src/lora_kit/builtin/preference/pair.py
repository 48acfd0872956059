"""A trainable policy and a frozen reference, as two adapters on one base."""

import copy
import os
from typing import Any, NamedTuple

from lora_kit.common.errors import LoraKitError
from lora_kit.common.progress import log
from lora_kit.model.model import Model
from lora_kit.settings import Plan


class Pair(NamedTuple):
    """The names of the two adapters, for `model.using_adapter`."""

    policy: str
    reference: str


def make_pair(
    model: Model,
    reference: str | os.PathLike[str] | None = None,
    *,
    policy_name: str = "policy",
    reference_name: str = "reference",
    **plan: Any,
) -> Pair:
    """Make the active adapter the policy, and add a frozen reference: the given adapter, or a copy of the policy.

    A model with no active adapter gets a fresh policy, from `plan`. The policy is left active.
    """
    check_names(policy_name, reference_name)
    adapters, start = model.adapters, model.active_adapter
    for name in {reference_name, policy_name} - {start if start == policy_name else None}:
        adapters.check_new_name(name)
    if start:
        Plan(**plan).refuse("the policy starts from the active adapter, which keeps its own plan. Leave it out")
    before = set(adapters.layouts)
    try:
        if start is None:
            model.add_adapter(policy_name, **plan)
        elif start != policy_name:
            _copy(model, start, policy_name)
        if reference is None:
            _copy(model, policy_name, reference_name)
        else:
            allowed = model.settings.allow_different_base
            model.load_adapter(reference, reference_name, trainable=False, allow_different_base=allowed)
    except BaseException:
        for name in adapters.layouts.keys() - before:
            model.remove_adapter(name)
        model.set_adapter(start)
        raise
    if start not in (None, policy_name):
        model.remove_adapter(str(start))
    adapters.set_trainable(policy_name, True)
    model.set_adapter(policy_name)
    if reference is None and adapters.is_fresh(policy_name):
        log.warning("The policy is a fresh adapter, so the reference is the base model.")
    return Pair(policy_name, reference_name)


def check_names(policy_name: str, reference_name: str) -> None:
    if policy_name == reference_name:
        raise LoraKitError(f"The policy and the reference are both called '{policy_name}'. Give them different names.")


def _copy(model: Model, source: str, name: str) -> None:
    model.adapters.attach(name, model.adapters.layouts[source], model.adapters.tensors(source), trainable=False)
    model.notes[name] = copy.deepcopy(model.notes[source])
