"""`train`: the one path of every training command."""

import os
from collections.abc import Sequence
from typing import Unpack

from lora_kit.common import LoraKitError
from lora_kit.configs import configurable
from lora_kit.data.reading.sources import Data
from lora_kit.keywords import TrainOptions
from lora_kit.model import Model
from lora_kit.objectives import Objective
from lora_kit.plugin.choices import objective_options
from lora_kit.processes import sync_errors
from lora_kit.settings import DataSettings, ModelSettings, NoiseSettings, Plan, TrainSettings, split_options, takes
from lora_kit.training.callbacks import Callback
from lora_kit.training.rounds import Rounds, run_rounds
from lora_kit.training.run import TrainResult, run_steps
from lora_kit.training.run_folder import RunFolder
from lora_kit.training.spec import RunOptions, resolve_run


@sync_errors()
@configurable
@takes(ModelSettings, Plan, DataSettings, NoiseSettings, TrainSettings)
def train(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[TrainOptions],
) -> TrainResult:
    """Train an adapter, and keep the run in the folder `output`.

    `model` is a loaded model, or anything that `load` takes. Its active adapter is trained; if it has none, one is
    added. `data` is a file, a folder, a Hub data set, a list of dicts or a `datasets.Dataset`; a list of those; or a
    sequence of the objective's own examples.
    `options` are those of `lora-kit train`, by their config-file names. `config` gives them as a file, a dict or a
    `TrainingArguments`, and `peft_config` as a `LoraConfig`.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise LoraKitError("`callbacks` must be a list of functions of the model and a step's metrics. Give one.")
    groups = ModelSettings, Plan, (objective or Objective).data_options, objective_options(), TrainSettings
    spec = resolve_run(
        model, data, eval_data, RunFolder(output), objective, RunOptions(*split_options(options, *groups))
    )
    return (run_rounds if isinstance(objective, Rounds) else run_steps)(spec, callbacks)
