"""Callbacks, and those that send a run's metrics to TensorBoard and to Weights & Biases."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_kit.common import LoraKitError, digest, import_extra
from lora_kit.model import Model

Callback = Callable[[Model, dict[str, Any]], object]
"""Called in every process after each step with its metrics, to which it may add. True saves and ends the run.
Any other result is ignored.
"""


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise LoraKitError("`callbacks` must be a list of functions of the model and a step's metrics. Give one.")


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        import_extra(name, f"--report-to {name}")


@contextlib.contextmanager
def trackers(names: Sequence[str], folder: Path, config: Mapping[str, Any], step: int) -> Iterator[list[Callback]]:
    with contextlib.ExitStack() as stack:
        callbacks: list[Callback] = []
        if "tensorboard" in names:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1))

            def to_tensorboard(_: Model, line: dict[str, Any]) -> None:
                for name, value in line.items():
                    if isinstance(value, int | float):
                        writer.add_scalar(name, value, line["step"])

            callbacks.append(to_tensorboard)
        if "wandb" in names:
            wandb = import_extra("wandb", "--report-to wandb")
            try:
                run = stack.enter_context(
                    wandb.init(name=folder.name, group=digest(str(folder))[:8], dir=folder, config=dict(config))
                )
            except wandb.Error as error:
                raise LoraKitError(
                    f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
                ) from error
            callbacks.append(lambda _, line: run.log(line, step=line["step"]))
        yield callbacks
