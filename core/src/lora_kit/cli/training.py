"""`train`."""

from typing import Any

from lora_kit.cli.options import DataOption, HeldOutOption, ModelArgument, RunOption, command
from lora_kit.cli.printing import print_run
from lora_kit.plugin.choices import objective_options
from lora_kit.settings import DataSettings, ModelSettings, Plan, TrainSettings


@command(ModelSettings, Plan, DataSettings, objective_options(), TrainSettings)
def train(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    from lora_kit.training import train

    print_run(train(model, data, output, eval_data=eval_data, **options))
