"""The command. It imports torch only when it runs."""

from typing import Any

import lora_kit_speculative
from lora_kit.commands import (
    DataOption,
    DataSettings,
    HeldOutOption,
    ModelArgument,
    ModelSettings,
    RunOption,
    command,
    print_facts,
    print_run,
)
from lora_kit_speculative.settings import AnswerSettings, DrafterPlan, DrafterSettings, DrafterTraining


@command(ModelSettings, DrafterPlan, DataSettings, DrafterSettings, AnswerSettings, DrafterTraining)
def train_drafter(
    model: ModelArgument, data: DataOption, output: RunOption, eval_data: HeldOutOption = None, **options: Any
) -> None:
    print_run(run := lora_kit_speculative.train_drafter(model, data, output, eval_data=eval_data, **options))
    if run.speedup is None:
        return
    accepted = [f"{share:.0%}" for name, share in run.metrics[-1].items() if name.startswith("eval_accepted_")]
    facts = {"held-out drafts accepted, by place": ", ".join(accepted)} if accepted else {}
    print()
    print_facts(
        facts | {"tokens a pass": f"{run.tokens_per_pass:.2f}", "speed against plain decoding": f"{run.speedup:.2f}x"}
    )
