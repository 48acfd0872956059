"""The commands. They import torch only when they run."""

from typing import Any

import lora_kit_rl
from lora_kit.commands import (
    DataOption,
    DataSettings,
    GenerationSettings,
    HeldOutOption,
    ModelArgument,
    ModelSettings,
    Plan,
    RewardOption,
    RunOption,
    command,
    decoding_options,
    print_run,
    print_table,
)
from lora_kit_rl.settings import DistillSettings, DistillTraining, GRPOSettings, GRPOTraining, RolloutSettings


@command(ModelSettings, Plan, DataSettings, GRPOSettings, decoding_options(RolloutSettings), GRPOTraining)
def grpo(
    model: ModelArgument,
    data: DataOption,
    reward: RewardOption,
    output: RunOption,
    eval_data: HeldOutOption = None,
    **options: Any,
) -> None:
    print_run(lora_kit_rl.grpo(model, data, output, reward=reward or [], eval_data=eval_data, **options))


@command(ModelSettings, Plan, DataSettings, DistillSettings, decoding_options(GenerationSettings), DistillTraining)
def distill(
    model: ModelArgument,
    data: DataOption,
    output: RunOption,
    eval_data: HeldOutOption = None,
    reward: RewardOption = None,
    **options: Any,
) -> None:
    print_run(run := lora_kit_rl.distill(model, data, output, eval_data=eval_data, reward=reward, **options))
    if run.after:
        rows = [(name.replace("_", " "), f"{run.before[name]:.4f}", f"{run.after[name]:.4f}") for name in run.after]
        print()
        print_table([("measure", "before", "after"), *rows])
