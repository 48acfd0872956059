"""`dpo`: preference tuning of a policy against a reference on the same base."""

import os
from collections.abc import Sequence
from typing import Any

from lora_kit.adapters.stored import StoredAdapter
from lora_kit.builtin.preference.loss import Preference
from lora_kit.builtin.preference.pair import check_names, make_pair
from lora_kit.common.files import absolute
from lora_kit.common.hashing import content_digest
from lora_kit.data.reading.locations import Data
from lora_kit.model.model import Model
from lora_kit.settings import DPOSettings
from lora_kit.sources.hub import locate
from lora_kit.training.loop import Callback
from lora_kit.training.run_folder import RunFolder
from lora_kit.training.train import TrainResult, train


class DPO(Preference):
    command = "dpo"
    settings: DPOSettings

    def __init__(self, settings: DPOSettings, folder: RunFolder, resume: bool) -> None:
        super().__init__(settings)
        self._folder, self._resume = folder, resume

    def check(self, model: Model) -> dict[str, Any]:
        settings = self.settings
        check_names(settings.policy_name, settings.reference_name)
        if settings.reference:
            stored = StoredAdapter(locate(settings.reference))
            self._folder.check_outside(stored.folder, "reference")
            tensors = stored.fit(model.adapters, model.whole_tensor)[1]
        elif self._has_users_pair(model):
            tensors = model.adapters.tensors(settings.reference_name)
        else:
            return {}
        return {"reference_adapter": content_digest(tensors), "reference": None}  # what it is counts, not where

    def prepare(self, model: Model) -> None:
        settings, held = self.settings, model.notes.get(self.settings.reference_name)
        if held and held.reference_of:
            if self._resume and held.reference_of == self._folder.path:
                return
            model.remove_adapter(settings.reference_name)
        if settings.reference or not self._has_users_pair(model):
            make_pair(
                model, settings.reference, policy_name=settings.policy_name, reference_name=settings.reference_name
            )
            model.notes[settings.reference_name].reference_of = self._folder.path

    def _has_users_pair(self, model: Model) -> bool:
        held = model.notes.get(self.settings.reference_name)
        return model.active_adapter == self.settings.policy_name and held is not None and not held.reference_of


def dpo(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> TrainResult:
    """As `train`, on preference data. `options` are those of `lora-kit dpo`.

    A loaded model is given a pair as by `make_pair`, unless you gave it one. Only the policy is saved.
    """
    settings = DPOSettings.take_from(options)
    if settings.reference:
        settings = settings.replace(reference=absolute(settings.reference))
    objective = DPO(settings, RunFolder(output), bool(options.get("resume")))
    return train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **options)
