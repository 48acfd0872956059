"""What a run leaves for people to read, and sending its metrics to TensorBoard and to Weights & Biases."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any

from lora_kit.builtin.reports.card import CARD, RECORD, card
from lora_kit.builtin.reports.curves import HELD_OUT, Lines, draw_curves, points
from lora_kit.commands import LoraKitError, import_extra, read_json
from lora_kit.model import Model
from lora_kit.objectives import content_digest
from lora_kit.training import Callback, Monitor

_CURVE = "loss.png"


class Reports(Monitor):
    options, reports = ("report_to",), (CARD, _CURVE)

    def __post_init__(self) -> None:
        for name in self.settings.report_to:
            import_extra(name, f"--report-to {name}")

    @contextlib.contextmanager
    def watching(self, config: Mapping[str, Any], step: int) -> Iterator[list[Callback]]:
        names, folder = self.settings.report_to, self.folder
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
                        wandb.init(
                            name=folder.name,
                            group=content_digest(str(folder))[:8],
                            dir=str(folder),
                            config=dict(config),
                        )
                    )
                except wandb.Error as error:
                    raise LoraKitError(
                        f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
                    ) from error
                callbacks.append(lambda _, line: run.log(line, step=line["step"]))
            yield callbacks

    def report(self, metrics: Lines) -> dict[str, str | bytes]:
        record = read_json(self.folder / RECORD)
        return {_CURVE: _picture(metrics), CARD: card(record, record["base"], results=_results(metrics))}


def _picture(lines: Lines) -> bytes:
    draw_curves({"": lines}, file := io.BytesIO())
    return file.getvalue()


def _results(lines: Lines) -> str:
    said = [f"The run took {len(lines):,} steps and {sum(line['tokens'] for line in lines):,} tokens."]
    for name in HELD_OUT:
        if measured := points(lines, f"eval_{name}"):
            said.append(f"Held-out {name.replace('_', ' ')} went from {measured[0][1]:.4f} to {measured[-1][1]:.4f}.")
    return f"{' '.join(said)}\n\n![The run's curves]({_CURVE})"
