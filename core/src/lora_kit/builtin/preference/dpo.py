"""`dpo`: preference tuning of a policy against a reference on the same base."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from lora_kit.builtin.preference.loss import Preference
from lora_kit.builtin.preference.pair import check_names, make_pair
from lora_kit.builtin.preference.settings import DPOSettings
from lora_kit.commands import (
    Data,
    DataSettings,
    Inputs,
    LoraKitError,
    ModelSettings,
    Plan,
    TrainSettings,
    absolute,
    configurable,
    takes,
)
from lora_kit.keywords import DPOOptions
from lora_kit.model import AdapterInfo, Model
from lora_kit.objectives import content_digest
from lora_kit.training import Callback, TrainResult, train


@dataclass(eq=False)
class _RunReference(AdapterInfo):
    """Of a reference that a run added, and not the user."""

    run: Path | None = None


def check_likelihood(model: Model) -> None:
    if not model.objective.has_likelihood(model):
        raise LoraKitError(
            f"This needs a likelihood or a bound on it, and the loss of {model.backbone.name} is neither. Use a "
            "masked-diffusion backbone, or `train` on the better answers."
        )


def has_user_supplied_reference(model: Model, name: str) -> bool:
    return name in model.adapter_info and not isinstance(model.adapter_info[name], _RunReference)


class DPO(Preference):
    command = "dpo"
    free_options = ("reference",)  # it may move
    settings: DPOSettings

    def __init__(self, settings: DPOSettings, output: Path, resume: bool) -> None:
        super().__init__(settings)
        self._output, self._resume = output, resume

    def input_paths(self) -> Inputs:
        return {"reference": [self.settings.reference]} if self.settings.reference else {}

    def check(self, model: Model) -> dict[str, Any]:
        settings, tensors = self.settings, None
        check_names(settings.policy_name, settings.reference_name)
        check_likelihood(model)
        if settings.reference:
            tensors = model.read_adapter(settings.reference)
        elif self._has_user_supplied_pair(model):
            tensors = model.adapter_tensors(settings.reference_name)
        return {"reference_adapter": tensors and content_digest(tensors)}

    def prepare(self, model: Model) -> None:
        settings, name = self.settings, self.settings.reference_name
        if isinstance(info := model.adapter_info.get(name), _RunReference):
            if self._resume and info.run == self._output:
                return
            model.remove_adapter(name)
        if settings.reference or not self._has_user_supplied_pair(model):
            make_pair(model, settings.reference, policy_name=settings.policy_name, reference_name=name)
            model.adapter_info[name] = _RunReference(**vars(model.adapter_info[name]), run=self._output)

    def _has_user_supplied_pair(self, model: Model) -> bool:
        is_policy = model.active_adapter == self.settings.policy_name
        return is_policy and has_user_supplied_reference(model, self.settings.reference_name)


@configurable
@takes(ModelSettings, Plan, DataSettings, DPOSettings, TrainSettings)
def dpo(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[DPOOptions],
) -> TrainResult:
    """As `train`, on preference data. `options` are those of `lora-kit dpo`.

    A loaded model is given a pair as by `make_pair`, unless you gave it one. Only the policy is saved.
    """
    settings = DPOSettings.take_from(rest := dict[str, Any](options))
    if settings.reference:
        settings = settings.replace(reference=absolute(settings.reference))
    objective = DPO(settings, Path(output).expanduser().resolve(), bool(options.get("resume")))
    return train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **rest)
