"""The command. It imports torch only when it runs."""

import dataclasses
from typing import Annotated, Any

import typer

from lora_kit.builtin.planning.gpus import GPUSettings
from lora_kit.commands import (
    DataOption,
    DataSettings,
    HeldOutOption,
    Json,
    ModelArgument,
    ModelSettings,
    Plan,
    TrainSettings,
    command,
    log,
    objective_options,
    print_facts,
    print_json,
    size_text,
)


@command(ModelSettings, Plan, DataSettings, objective_options(), TrainSettings, GPUSettings)
def plan(
    model: ModelArgument,
    data: DataOption,
    eval_data: HeldOutOption = None,
    output: Annotated[
        str | None, typer.Option(help="Not used, so that a command of `train` can be given as it is.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    from lora_kit.builtin.planning.plan import plan
    from lora_kit.builtin.planning.search import as_flags

    found = plan(model, data, eval_data=eval_data, **options)
    if found.needed:
        without = f" {found.fewest_gpus} GPUs would do without 4-bit weights." if found.fewest_gpus else ""
        log.warning(f"It fits only with {as_flags({name: found.settings[name] for name in found.needed})}.{without}")
    if json:
        return print_json(dataclasses.asdict(found))
    print_facts(
        {
            "GPUs": f"{found.gpus} x {found.gpu}, with {size_text(found.gpu_memory)} each",
            "fits with": as_flags(found.settings),
            "estimated memory on each": size_text(sum(found.memory.values())),
            **{f"  {name}": size_text(size) for name, size in found.memory.items()},
            **{name: getattr(found, name) for name in ("examples", "steps", "tokens")},
            "estimated hours": " to ".join(
                f"{each:,.0f}" if each >= 10 else f"{max(each, 0.001):.2g}" for each in found.hours
            ),
        }
    )
    print(f"\n{found.assumption}")
