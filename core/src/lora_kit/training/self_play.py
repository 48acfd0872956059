"""`spin`: rounds of DPO in which the data's answers are chosen and the model's own rejected (arXiv 2401.01335)."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_kit.answering import Questions, answer, json_lines
from lora_kit.data.reading import Reader
from lora_kit.data.sources import Data, absolute, as_sources
from lora_kit.errors import LoraKitError
from lora_kit.files import read_json, write_json, write_text
from lora_kit.launch import is_leader
from lora_kit.loading import inspect_then_load
from lora_kit.model import Model
from lora_kit.processes import gather, lead, together
from lora_kit.progress import log
from lora_kit.settings import (
    DataSettings,
    ModelSettings,
    PreferenceSettings,
    ReadSettings,
    SelfPlaySettings,
    TrainSettings,
    flag,
    split_options,
)
from lora_kit.training import reports
from lora_kit.training.job import TrainResult, train
from lora_kit.training.loop import Callback
from lora_kit.training.preferences import dpo
from lora_kit.training.run_folder import CONFIG, METRICS, SELF_PLAY, RunFolder

_FILES = {"data": "generations.jsonl", "eval_data": "held-out-generations.jsonl"}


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
    groups = split_options(options, ModelSettings, DataSettings, PreferenceSettings, SelfPlaySettings, TrainSettings)
    model_settings, data_settings, preference, play, settings = groups
    folder = RunFolder(output)
    lead(lambda: folder.check_vacancy(settings))
    skeleton, load = inspect_then_load(model, model_settings)
    if skeleton.active_adapter is None:
        raise LoraKitError("Self-play starts from an adapter. Make one with `lora-kit train`, and give it as MODEL.")
    held = skeleton.notes.get(preference.reference_name)
    if preference.reference or (held and not held.reference_of):
        raise LoraKitError("In self-play each round's reference is the policy as it starts. Give it no other.")
    if any(
        Path(name).resolve().is_relative_to(folder.path)
        for name in (model, model_settings.adapter)
        if isinstance(name, str | os.PathLike)
    ):
        raise LoraKitError(f"The starting adapter lies in {folder.path}. Choose another --output.")
    sources = {name: as_sources(given) for name, given in (("data", data), ("eval_data", eval_data)) if given}
    questions = {name: Questions(skeleton, names, data_settings) for name, names in sources.items()}
    if unanswered := next((q for each in questions.values() for q in each if q.reference is None), None):
        raise LoraKitError(f"{unanswered.conversation.where} ends in no answer to prefer. Add one, or remove the row.")
    if settings.dry_run:
        checked = model_settings.given() | data_settings.given() | settings.given()
        return train(model, data, output, **checked)
    # A round reads the generations, not the user's files.
    shared = {name: value for name, value in data_settings.given().items() if name not in ReadSettings.model_fields}
    shared |= preference.given() | settings.given() | {"overwrite": False}
    fixed = {name: Reader(names, data_settings).fingerprint() for name, names in sources.items()}
    fixed |= {name: value for name, value in play.plain().items() if name not in ("rounds", "generation_batch_size")}
    fixed |= settings.fixed() | {"steps": settings.steps, "epochs": settings.epochs} | preference.plain()
    fixed |= {name: value for name, value in data_settings.plain().items() if name != "skip_bad_rows"}
    config: dict[str, Any] = {"model": absolute(os.fspath(model))} if not isinstance(model, Model) else {}
    config |= {"output": str(folder.path), **{name: list(map(absolute, names)) for name, names in sources.items()}}
    config |= {
        name: value
        for group in groups
        for name, value in group.plain().items()
        if name in group.given() or group is not model_settings
    }
    with folder.locked():
        lead(lambda: _begin(folder, settings, fixed, config, play.rounds))
        player = load()
        metrics: list[dict[str, Any]] = []
        for number in range(1, play.rounds + 1):
            place = folder.path / f"round-{number}"
            log.info(f"Round {number} of {play.rounds}.")
            files = {name: place / _FILES[name] for name in questions}
            for name, path in files.items():
                if not lead(path.exists):
                    _play(player, questions[name], play, settings.seed + number, path, is_needed=name == "data")
                if not all(gather(lead(path.exists) and path.exists())):
                    raise LoraKitError(f"Not every machine sees {path}. Self-play needs an --output that they share.")
            shared |= {"seed": settings.seed + number, "resume": lead((place / CONFIG).exists)}
            held_out = files["eval_data"] if "eval_data" in files and files["eval_data"].stat().st_size else None
            run = dpo(player, files["data"], place, eval_data=held_out, callbacks=callbacks, **shared)
            metrics += [line | {"step": len(metrics) + line["step"], "round": number} for line in run.metrics]
            if is_leader() and number == 1:
                folder.write_config(config)  # a resumed run's, now that the round has accepted its model
            if is_leader() and not (folder.path / f"round-{number + 1}" / CONFIG).exists():
                write_text(folder.path / METRICS, "".join(json.dumps(line) + "\n" for line in metrics))
                folder.publish(lambda path: player.save_adapter(path, dtype=settings.save_dtype))
            if len(run.metrics) < run.steps:  # a callback ended it
                break
        lead(lambda: reports.write_reports(folder, player))
    return dataclasses.replace(run, output=folder.path, steps=len(metrics), metrics=metrics)


def _begin(
    folder: RunFolder, settings: TrainSettings, fixed: dict[str, Any], config: Mapping[str, Any], rounds: int
) -> None:
    state = folder.path / SELF_PLAY
    if settings.resume and state.exists():
        before = read_json(state)
        if before.get("version") != 1:
            raise LoraKitError(
                f"{state} has format version {before.get('version')}, from a later lora-kit. Upgrade it."
            )
        changed = [flag(name) for name, value in before["fixed"].items() if fixed.get(name) != value]
        changed += [flag(name) for name in ("eval_data", "max_new_tokens") if name in fixed.keys() - before["fixed"]]
        if changed := changed + ["--rounds"] * (folder.path / f"round-{rounds + 1}").exists():
            raise LoraKitError(
                f"Cannot resume {folder.path}: {', '.join(changed)} changed. Use --config {folder.path / CONFIG}."
            )
    elif settings.resume and any(folder.metrics()):
        raise LoraKitError(f"{folder.path} holds a run that is not self-play. Choose another --output.")
    if not (settings.resume and state.exists()):
        folder.write_config(config)
        folder.clear()
        write_text(folder.path / METRICS, "")
        write_json(state, {"version": 1, "fixed": fixed})


def _play(model: Model, questions: Questions, play: SelfPlaySettings, seed: int, path: Path, is_needed: bool) -> None:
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
