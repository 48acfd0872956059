"""`dpo`: preference tuning of a policy against a reference on the same base."""

import os
from collections.abc import Sequence
from typing import Any

from lora_kit.adapters.stored import StoredAdapter
from lora_kit.data.sources import Data
from lora_kit.files import content_digest
from lora_kit.model import Model
from lora_kit.objectives.preference import Preference
from lora_kit.pair import check_names, make_pair
from lora_kit.settings import PreferenceSettings, split_options
from lora_kit.sources.hub import locate
from lora_kit.training.job import TrainResult, train
from lora_kit.training.loop import Callback


class DPO(Preference):
    def check(self, model: Model) -> dict[str, Any]:
        check_names(self.settings.policy_name, self.settings.reference_name)
        if self.settings.reference is None:
            return {}
        stored = StoredAdapter(locate(self.settings.reference))
        return {"reference_adapter": content_digest(stored.fit(model.adapters, model.whole_tensor)[1])}

    def prepare(self, model: Model) -> None:
        settings = self.settings
        is_paired = model.active_adapter == settings.policy_name and settings.reference_name in model.adapters.layouts
        if settings.reference or not is_paired:
            make_pair(
                model, settings.reference, policy_name=settings.policy_name, reference_name=settings.reference_name
            )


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

    A loaded model is given a pair as by `make_pair`, unless it has one. Only the policy is saved.
    """
    own = {name: options.pop(name) for name in PreferenceSettings.model_fields if name in options}
    objective = DPO(*split_options(own, PreferenceSettings))
    return train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **options)
