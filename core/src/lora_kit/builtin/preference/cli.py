"""The commands. They import torch only when they run."""

from typing import Any

from lora_kit.builtin.preference.settings import DPOSettings, SpinGenerationSettings, SpinSettings
from lora_kit.commands import (
    DataOption,
    DataSettings,
    HeldOutOption,
    ModelArgument,
    ModelSettings,
    Plan,
    RunOption,
    TrainSettings,
    command,
    decoding_options,
    print_run,
)


@command(ModelSettings, Plan, DataSettings, DPOSettings, TrainSettings)
def dpo(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    from lora_kit.builtin.preference.dpo import dpo

    print_run(dpo(model, data, output, eval_data=eval_data, **options))


@command(ModelSettings, DataSettings, SpinSettings, decoding_options(SpinGenerationSettings), TrainSettings)
def spin(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    from lora_kit.builtin.preference.spin import spin

    print_run(spin(model, data, output, eval_data=eval_data, **options))
