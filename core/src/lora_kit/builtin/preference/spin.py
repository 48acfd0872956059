"""`spin`: rounds of DPO in which the data's answers are chosen and the model's own rejected (arXiv 2401.01335)."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_kit.builtin.preference.dpo import dpo
from lora_kit.common.errors import LoraKitError
from lora_kit.common.files import absolute, read_json, write_json, write_text
from lora_kit.common.progress import log
from lora_kit.common.ranks import is_leader
from lora_kit.data.reading import Reader
from lora_kit.data.reading.locations import Data, as_sources
from lora_kit.model.loading import inspect_then_load
from lora_kit.model.model import Model
from lora_kit.processes.collectives import gather, lead, together
from lora_kit.settings import (
    FROM_PYTHON,
    DataSettings,
    ModelSettings,
    PreferenceSettings,
    ReadSettings,
    SelfPlaySettings,
    TrainSettings,
    flag,
    split_options,
)
from lora_kit.tasks.prompts import Prompts, answer, json_lines
from lora_kit.training import reports
from lora_kit.training.loop import Callback, check_callbacks
from lora_kit.training.run_folder import CONFIG, METRICS, SELF_PLAY, RunFolder
from lora_kit.training.train import TrainResult, train

_FILES = {"data": "generations.jsonl", "eval_data": "held-out-generations.jsonl"}
_VERSION = 1


@together()
def spin(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> TrainResult:
    """As `train`, by self-play from a starting adapter. Each round is a run of its own, in `output`/round-N."""
    check_callbacks(callbacks)
    games = _Games(RunFolder(output), data, eval_data, options)
    folder, settings = games.folder, games.settings
    lead(lambda: folder.check_vacancy(settings))
    meta_model, load = inspect_then_load(model, games.loading)
    games.check_start(meta_model, is_loaded=isinstance(model, Model))
    questions = games.questions(meta_model)
    if settings.dry_run:
        one = train(model, data, output, **games.loading.given(), **games.reading.given(), **settings.given())
        return dataclasses.replace(one, steps=one.steps * games.play.rounds)
    config = games.config(model)
    with folder.locked():
        lead(lambda: games.begin(config))
        player = load()
        metrics: list[dict[str, Any]] = []
        for number in range(1, games.play.rounds + 1):
            run = games.run_round(number, player, questions, callbacks)
            metrics += [line | {"step": len(metrics) + line["step"], "round": number} for line in run.metrics]
            if is_leader() and number == 1:
                folder.write_config(config)  # a resumed run's, now that the round has accepted its model
            if is_leader() and not (games.place(number + 1) / CONFIG).exists():
                write_text(folder.path / METRICS, "".join(json.dumps(line) + "\n" for line in metrics))
                folder.publish(lambda path: player.save_adapter(path, dtype=settings.save_dtype))
            if len(run.metrics) < run.steps:  # a callback ended it
                break
        lead(lambda: reports.write_reports(folder, player))
    return dataclasses.replace(run, output=folder.path, steps=len(metrics), metrics=metrics)


class _Games:
    """What the rounds share."""

    def __init__(self, folder: RunFolder, data: Data, eval_data: Data | None, options: Mapping[str, Any]) -> None:
        self.folder = folder
        self.loading, self.reading, self.preference, self.play, self.settings = split_options(
            options, ModelSettings, DataSettings, PreferenceSettings, SelfPlaySettings, TrainSettings
        )
        self.sources = {"data": as_sources(data)} | ({"eval_data": as_sources(eval_data)} if eval_data else {})

    def place(self, number: int) -> Path:
        return self.folder.path / f"round-{number}"

    def check_start(self, model: Model, is_loaded: bool) -> None:
        if model.active_adapter is None:
            raise LoraKitError("Self-play starts from an adapter. Give one from `lora-kit train` as MODEL.")
        held = model.notes.get(self.preference.reference_name)
        if held and not held.reference_of:
            raise LoraKitError("In self-play each round's reference is the policy as it starts. Give it no other.")
        if not is_loaded and (stored_at := model.notes[model.active_adapter].folder):
            self.folder.check_outside(stored_at, "starting adapter")
            if (base := Path(model.source.name)).exists():  # not a Hub id
                self.folder.check_outside(base, "base model")

    def questions(self, model: Model) -> dict[str, Prompts]:
        found = {name: Prompts(model, names, self.reading) for name, names in self.sources.items()}
        if unanswered := next((q for each in found.values() for q in each if q.reference is None), None):
            raise LoraKitError(f"{unanswered.conversation.where} ends in no answer to prefer. Add one to the row.")
        return found

    def config(self, model: Model | str | os.PathLike[str]) -> dict[str, Any]:
        config: dict[str, Any] = {"command": FROM_PYTHON, "output": str(self.folder.path)}
        if not isinstance(model, Model):
            config |= {"command": "spin", "model": absolute(os.fspath(model))}
        config |= {name: list(map(absolute, names)) for name, names in self.sources.items()}
        config |= self.loading.model_dump(mode="json", exclude_unset=True)  # the adapter's record has the rest
        return config | self.reading.plain() | self.preference.plain() | self.play.plain() | self.settings.plain()

    def begin(self, config: Mapping[str, Any]) -> None:
        """Clear the folder, or check that its run can be resumed."""
        folder, state = self.folder, self.folder.path / SELF_PLAY
        if self.settings.resume and state.exists():
            return self._check_unchanged(state)
        if self.settings.resume and any(folder.metrics()):
            raise LoraKitError(f"{folder.path} holds a run that is not self-play. Choose another --output.")
        fixed = self._fixed()
        folder.write_config(config)
        folder.clear()
        write_text(folder.path / METRICS, "")
        write_json(state, {"version": _VERSION, "fixed": fixed})

    def run_round(
        self, number: int, player: Model, questions: Mapping[str, Prompts], callbacks: Sequence[Callback]
    ) -> TrainResult:
        log.info(f"Round {number} of {self.play.rounds}.")
        place, seed = self.place(number), self.settings.seed + number
        files = {name: place / _FILES[name] for name in questions}
        for name, path in files.items():
            if not lead(path.exists):
                _play(player, questions[name], self.play, seed, path, is_needed=name == "data")
            if not all(gather(lead(path.exists) and path.exists())):
                raise LoraKitError(f"Not every machine sees {path}. Self-play needs an --output that they share.")
        # A round reads the generations, not the user's files.
        options = {name: value for name, value in self.reading.given().items() if name not in ReadSettings.options()}
        options |= self.preference.given() | self.settings.given()
        options |= {"overwrite": False, "seed": seed, "resume": lead((place / CONFIG).exists)}
        held_out = files["eval_data"] if "eval_data" in files and files["eval_data"].stat().st_size else None
        return dpo(player, files["data"], place, eval_data=held_out, callbacks=callbacks, **options)

    def _fixed(self) -> dict[str, Any]:
        return {
            "eval_data": None,
            **{name: Reader(names, self.reading).fingerprint() for name, names in self.sources.items()},
            **self.play.model_dump(mode="json", exclude={"rounds", "generation_batch_size"}),
            **self.settings.fixed(),
            **self.settings.model_dump(include={"steps", "epochs"}),
            **self.preference.plain(),
            **self.reading.model_dump(mode="json", exclude={"skip_bad_rows"}),
        }

    def _check_unchanged(self, state: Path) -> None:
        before, fixed = read_json(state), self._fixed()
        if before.get("version") != _VERSION:
            raise LoraKitError(f"{state} has format version {before.get('version')}. Upgrade lora-kit.")
        changed = [flag(name) for name, value in before["fixed"].items() if fixed.get(name) != value]
        if self.place(self.play.rounds + 1).exists():
            changed.append("--rounds")
        if changed:
            folder = self.folder.path
            raise LoraKitError(f"Cannot resume {folder}: {', '.join(changed)} changed. Use --config {folder / CONFIG}.")


def _play(model: Model, questions: Prompts, play: SelfPlaySettings, seed: int, path: Path, is_needed: bool) -> None:
    """Write a preference row for each prompt that the model answers differently from the data."""
    options = {
        "temperature": play.temperature,
        "max_new_tokens": play.max_new_tokens,
        "batch_size": play.generation_batch_size,
    }
    decoding = model.decoding(seed=seed, **{name: value for name, value in options.items() if value is not None})
    same = empty = 0
    with json_lines(path) as write:
        for question, own in answer(model, questions, len(questions), decoding):
            if own.strip() == (question.reference or "").strip():
                same += 1
            elif not own.strip() or "\0" in own:  # which no data file may hold
                empty += 1
            else:
                row = {"prompt": question.conversation.messages, "chosen": question.reference, "rejected": own}
                write(row | ({"tools": tools} if (tools := question.conversation.tools) else {}))
        log.warning(
            f"Left out {same:,} of {len(questions):,} pairs whose answers are the same, "
            f"and {empty:,} that are empty or not text."
        )
        if same + empty == len(questions) and is_needed:
            raise LoraKitError(
                f"Self-play stops at {path.parent.name}: every answer is the same as the data's, or empty, so there is "
                "nothing to prefer. Earlier rounds are kept. Start a new run from them, with harder data or a higher "
                "--temperature."
            )
