"""`spin`: rounds of DPO in which the data's answers are chosen and the model's own rejected (arXiv 2401.01335)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from lora_kit.builtin.preference.dpo import DPO, check_likelihood, has_user_supplied_reference
from lora_kit.builtin.preference.settings import DPOSettings, SpinGenerationSettings, SpinSettings
from lora_kit.builtin.prompts import Prompts
from lora_kit.commands import (
    Data,
    DataSettings,
    DecodeSettings,
    LoraKitError,
    ModelSettings,
    TrainSettings,
    configurable,
    decoding_options,
    log,
    takes,
)
from lora_kit.keywords import SpinOptions
from lora_kit.model import Model
from lora_kit.processes import gather, on_main_process
from lora_kit.training import Callback, Round, Rounds, TrainResult, train

_FILES = {"data": "generations.jsonl", "eval_data": "held-out-generations.jsonl"}


class SelfPlay(Rounds):
    command = "spin"
    free_options = ("rounds", "generation_batch_size", "generation_token_budget")

    def __init__(self, settings: SpinSettings, generation: SpinGenerationSettings) -> None:
        self.rounds, self._settings = settings.rounds, settings
        self._generation = generation.replace(temperature=generation.temperature)

    def read(self, model: Model, sources: Sequence[str], settings: DataSettings) -> Sequence[Any]:
        if unanswered := next((each for each in Prompts(model, sources, settings) if each.reference is None), None):
            raise LoraKitError(f"{unanswered.where} ends in no answer to prefer. Add one to the row.")
        return super().read(model, sources, settings)

    def lengths(self, example: Any) -> Sequence[int]:
        return [len(example)] * 2

    def options(self) -> dict[str, Any]:
        return (
            self._settings.plain()
            | dict.fromkeys(self._generation.options())
            | self._generation.model_dump(mode="json", exclude_unset=True)
        )

    def describe(self, model: Model) -> str:
        return "DPO against the model's own answers (SPIN)"

    def check(self, model: Model) -> dict[str, Any]:
        if model.active_adapter is None:
            raise LoraKitError("Self-play starts from an adapter. Give one from `lora-kit train` as MODEL.")
        if has_user_supplied_reference(model, self._settings.reference_name):
            raise LoraKitError("In self-play each round's reference is the policy as it starts. Give it no other.")
        check_likelihood(model)
        model.decoding(**self._generation.for_decoding())
        return {}

    def train_round(self, model: Model, current: Round) -> TrainResult:
        given, files = self._generation.seed, {name: current.folder / _FILES[name] for name in current.sources}
        seed = current.options["seed"] if given is None else given + current.number
        decoding = model.decoding(**self._generation.for_decoding()).replace(seed=seed)
        for name, path in files.items():
            if not on_main_process(path.exists):
                _write_pairs(model, Prompts(model, current.sources[name], current.reading), decoding, current, path)
            if not all(gather(on_main_process(path.exists) and path.exists())):
                raise LoraKitError(f"Not every machine sees {path}. Self-play needs an --output that they share.")
        held_out = files["eval_data"] if "eval_data" in files and files["eval_data"].stat().st_size else None
        loss = DPO(DPOSettings.take_from(self._settings.given()), current.folder, current.options["resume"])
        return current.train(model, loss, files["data"], held_out)


@configurable
@takes(ModelSettings, DataSettings, SpinSettings, SpinGenerationSettings, TrainSettings)
def spin(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[SpinOptions],
) -> TrainResult:
    """As `train`, by self-play from a starting adapter. Each round is a run of its own, in `output`/round-N."""
    rest: dict[str, Any] = dict(options)
    objective = SelfPlay(SpinSettings.take_from(rest), decoding_options(SpinGenerationSettings).take_from(rest))
    return train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **rest)


def _said(answer: dict[str, Any]) -> tuple[str, str]:
    return answer.get("reasoning_content", "").strip(), answer["content"].strip()


def _write_pairs(model: Model, prompts: Prompts, decoding: DecodeSettings, current: Round, path: Path) -> None:
    """Write a preference row for each prompt that the model answers differently from the data."""
    same, empty, count = 0, 0, len(prompts) * decoding.samples
    with current.json_lines(path.name) as write:
        for prompt, answer in prompts.answers(model, decoding):
            apart = {"reasoning_content": prompt.reasoning} if prompt.reasoning else {}
            chosen, rejected = (
                {"role": "assistant", "content": prompt.reference} | apart,
                model.chat.read_answer(answer.text, prompt.ids, answer.ids),
            )
            if _said(rejected) == _said(model.chat.read_answer(prompt.reference or "") | apart):
                same += 1
            elif not any(_said(rejected)) or "\0" in answer.text:  # which no data file may hold
                empty += 1
            else:
                sides = {"chosen": chosen, "rejected": rejected}
                row = {name: [side] if "reasoning_content" in side else side["content"] for name, side in sides.items()}
                extras = {"tools": prompt.tools, "chat_template_kwargs": prompt.template_options}
                write({"prompt": prompt.messages} | row | {name: value for name, value in extras.items() if value})
        log.warning(
            f"Left out {same:,} of {count:,} pairs whose answers are the same, "
            f"and {empty:,} that are empty or not text."
        )
        if same + empty == count and path.name == _FILES["data"]:
            raise LoraKitError(
                f"Self-play stops at {path.parent.name}: every answer is the same as the data's, or empty, so there is "
                "nothing to prefer. Earlier rounds are kept. Start a new run from them, with harder data or a higher "
                "--temperature."
            )
