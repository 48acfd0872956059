"""`grpo`: sample groups of answers, reward them, and move the adapter toward each group's better ones."""

import functools
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from lora_kit import Callback, Engine, LoraKitError, Model, Prompt, TrainResult, train
from lora_kit.commands import (
    Data,
    DataSettings,
    GenerationSettings,
    Inputs,
    ModelSettings,
    Plan,
    TrainSettings,
    configurable,
    decoding_options,
    log,
    takes,
)
from lora_kit.decoding import BlockDecoder, CanvasDecoder
from lora_kit.objectives import Mean, Objective, Scored, Step, StepError
from lora_kit.processes import on_main_process
from lora_kit.scores import Rewards, RewardSource, Scores
from lora_kit_rl.estimators import GroupNoise, Replay, advantages, choose_estimator
from lora_kit_rl.keywords import GRPOOptions
from lora_kit_rl.likelihoods import SharedPass, joined, to_device_of
from lora_kit_rl.prompts import FREE_OPTIONS, read_prompts, recorded
from lora_kit_rl.rollouts import Rollout, roll_out
from lora_kit_rl.settings import GRPOSettings, GRPOTraining, RolloutSettings, take_with_defaults
from lora_kit_rl.watching import Watch, figures

_OLD, _REFERENCE = "grpo-old", "grpo-reference"  # frozen copies of the adapter, on the same base
_MOST_ROLLOUTS = 2**20  # of a step, which holds them all
_RULES = ("order", "confidence", *GenerationSettings.thresholds)


@dataclass
class Experience:
    """A batch of rollouts, as its updates need it."""

    rollouts: list[Rollout]
    advantages: list[list[float]]  # [groups, group size]
    figures: dict[str, Mean]


class Part(NamedTuple):
    group: int
    advantage: float
    items: list[Scored]


class GRPO(Objective):
    command = "grpo"
    free_options = FREE_OPTIONS
    example_type = NoneType  # only rows, which `read` checks against the rewards
    best_metric = ("reward", "max")

    def __init__(
        self, rewards: Rewards, settings: GRPOSettings, generation: GenerationSettings, name: str = ""
    ) -> None:
        if generation.samples > 1:
            raise LoraKitError("--samples does not apply: a prompt gets --group-size answers. Use that.")
        self.rewards, self.settings, self.repeats = rewards, settings, settings.updates
        self._generation, self._watch, self._steps_done = generation, Watch(), 0
        self._name = name  # of the run
        self._experience: Experience | None = None
        self._model: Model | None = None
        self._copies = [_OLD] * (settings.updates > 1) + [_REFERENCE] * (settings.beta > 0)

    def read(self, model: Model, sources: Sequence[str], settings: DataSettings) -> Sequence[Prompt]:
        canvas = model.decoding(**self._generation.for_decoding()).max_new_tokens
        check = functools.partial(self.rewards.check, model)
        prompts = read_prompts(model, sources, settings, self.settings.system, canvas, check)
        self._held_out_count = len(prompts)  # which are read last
        return prompts

    def check(self, model: Model) -> dict[str, Any]:
        kind, given = choose_estimator(model, self.settings), self._generation.for_decoding()
        given.pop("seed", None)
        if given.get("grow_by"):
            raise LoraKitError("--grow-by does not apply: an answer is scored on the canvas that it had. Leave it out.")
        greedy = {name: value for name, value in given.items() if name not in ("top_k", "top_p")}
        self._greedy = model.decoding(**dict[str, Any](greedy, temperature=0))
        if kind is Replay:
            _check_replayable(model, given)
            # Choosing positions by the confidence of what was drawn is a part of the policy that replay does not score.
            given |= {} if given.keys() & set(_RULES) else {"order": "left-to-right"}
        self.decoding_settings = model.decoding(**given)
        self.estimator = kind(self.settings, self.decoding_settings)
        for option, owner in (("draws", "espo"), ("stage_passes", "replay")):
            if getattr(self.settings, option) != GRPOSettings.options()[option].default and kind.name != owner:
                log.warning(f"--{option.replace('_', '-')} has no effect without --estimator {owner}.")
        if self.settings.epsilon is not None and self.settings.updates == 1:
            log.warning("--epsilon has no effect without --updates above 1: a first update's ratio is 1.")
        return {}

    def lengths(self, example: Prompt) -> Sequence[int]:
        return [(len(example.ids) + self.estimator.canvas) * self.estimator.sequences] * self.settings.group_size

    def options(self) -> dict[str, Any]:
        sources = {"reward": self.rewards.sources}
        return sources | self.settings.model_dump(mode="json") | recorded(self._generation)

    def describe(self, model: Model) -> str:
        return f"GRPO with {self.estimator.name}"

    def describe_metrics(self, model: Model) -> str:
        return "reward is the mean of the sampled answers, and eval reward of greedy ones. loss stays near zero."

    def input_paths(self) -> Inputs:
        return {"reward": self.rewards.files}

    def decoding(self, examples: Sequence[Any]) -> dict[str, Any]:
        return {"max_new_tokens": self.estimator.canvas}

    def prepare(self, model: Model) -> None:
        self._model = model
        for name in self._copies:
            model.copy_adapter(str(model.active_adapter), name)

    def remove_copies(self) -> None:
        for name in self._copies:
            if self._model and name in self._model.adapter_info:
                self._model.remove_adapter(name)

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        if not step.training:
            return self._evaluate(model, step)
        is_fresh, started = step.number % self.repeats == 0, time.perf_counter()
        # With dropout, a ratio would not start at 1.
        with model.using_adapter(model.active_adapter, dropout=False):
            if is_fresh and self._steps_done == step.number:  # and not done again for want of memory
                self._experience = self._explore(model, step)
            self._steps_done, seconds = step.number + 1, time.perf_counter() - started
            assert self._experience
            metrics = self.update(model, step, self._experience, is_fresh)
        return self._experience.figures | metrics | {"rollout_seconds": Mean(seconds, 1)}

    def update(self, model: Model, step: Step, experience: Experience, is_fresh: bool) -> dict[str, Mean]:
        """The gradient of one update. In the first on a batch, the old policy is the policy itself."""
        parts, divisor = self._parts(model, step, experience), self.estimator.divisor(experience.rollouts)
        metrics = dict.fromkeys(["loss", "clip_ratio", *["kl"] * (self.settings.beta > 0)], Mean())
        if not parts:
            step.decline()
        for group in step.passes([sum(map(len, part.items)) for part in parts]):
            found = self._losses(model, [parts[index] for index in group], step.token_budget, is_fresh)
            step.backward(share := found.pop("loss").sum() / divisor)
            metrics["loss"] = metrics["loss"].plus(share * len(parts), len(group))
            metrics |= {name: metrics[name].plus(values.sum(), len(values)) for name, values in found.items()}
        lengths = [len(prompt.ids) for prompt in step.examples] * self.settings.group_size
        return metrics | {"tokens": Mean(sum(lengths) + sum(len(each.ids) for each in experience.rollouts), 1)}

    def _parts(self, model: Model, step: Step, experience: Experience) -> list[Part]:
        """None for a group whose rewards are all equal."""
        offset = np.random.default_rng([step.seed, 2, step.first_place]).random()
        size, parts = self.settings.group_size, []
        for index, (prompt, group) in enumerate(zip(step.examples, experience.advantages, strict=True)):
            noise = GroupNoise(int(step.rng(index).integers(2**63)), (offset + index / len(step.examples)) % 1)
            for rollout, advantage in zip(experience.rollouts[index * size : (index + 1) * size], group, strict=True):
                if advantage or (self.settings.beta and any(group)):
                    parts += [
                        Part(index, advantage, own) for own in self.estimator.parts(model, prompt.ids, rollout, noise)
                    ]
        return parts

    def _losses(self, model: Model, parts: Sequence[Part], token_budget: int, is_fresh: bool) -> dict[str, Tensor]:
        """One pass of the policy, and one without gradients for each of its copies that is needed."""
        shared = SharedPass([(part.group, item) for part in parts for item in part.items], token_budget)
        counts = [sum(len(item.targets) for item in part.items) for part in parts]
        weights = joined([item.weights for part in parts for item in part.items])
        sampling = self.decoding_settings if self.estimator.as_sampled else None

        def terms() -> Tensor:
            values = shared.log_probabilities(model, sampling)  # [rows]
            values = values * to_device_of(values, weights)
            if self.estimator.per_answer and parts:
                return torch.stack([own.sum() for own in values.split(counts)])
            return values

        def frozen(name: str) -> Tensor:
            with torch.no_grad(), model.using_adapter(name):
                return terms()

        old = None if is_fresh else frozen(_OLD)
        reference = frozen(_REFERENCE) if self.settings.beta else None
        now, advantage = terms(), np.array([part.advantage for part in parts], dtype=float)
        advantage = advantage if self.estimator.per_answer else advantage.repeat(counts)
        return self.estimator.losses(now, now.detach() if old is None else old, reference, to_device_of(now, advantage))

    def _explore(self, model: Model, step: Step) -> Experience:
        size, seed = self.settings.group_size, step.seed if self._generation.seed is None else self._generation.seed
        settings = self.decoding_settings.replace(seed=seed)
        rollouts = roll_out(model, step, settings, size, keep_trajectory=isinstance(self.estimator, Replay))
        rows = [prompt for prompt in step.examples for _ in range(size)]
        scores = self._score(model, rows, rollouts, step.number)
        self._watch.see_rollouts(step.number + 1, rows, rollouts, scores, size)
        if _OLD in self._copies:
            _assign(model, _OLD, model.adapter_tensors())
        found = advantages(self.estimator, scores.total.reshape(-1, size))
        return Experience(rollouts, found.tolist(), figures(scores, rollouts, size))

    def _evaluate(self, model: Model, step: Step) -> dict[str, Mean]:
        rollouts = roll_out(model, step, self._greedy, 1)
        scores = self._score(model, step.examples, rollouts, self._steps_done)
        self._watch.see_held_out(scores)
        if step.first_place + len(step.examples) == self._held_out_count:
            self._watch.end_evaluation()
        return figures(scores, rollouts, 1)

    def _score(self, model: Model, rows: Sequence[Prompt], rollouts: Sequence[Rollout], number: int) -> Scores:
        """In one process, so that all have the same rewards even if a function's vary, or the same error."""
        run = model.adapter_info[model.active_adapter].training
        steps, epochs = run["planned_steps"], run["planned_epochs"]
        state = {"global_step": number, "max_steps": steps, "epoch": epochs * number / steps}
        state |= {"num_train_epochs": math.ceil(epochs), "run_name": self._name}
        try:
            return on_main_process(lambda: self.rewards.score(model, rows, rollouts, **state))
        except LoraKitError as error:
            raise StepError(str(error)) from error

    def state_dict(self) -> dict[str, Tensor]:
        assert self._model
        is_between = self._steps_done % self.repeats > 0 and self._experience
        plain = {"steps": self._steps_done, "watch": vars(self._watch) | {"held_out": []}}
        text = json.dumps(plain | {"experience": vars(self._experience) if is_between else None})
        copies = [name for name in self._copies if name != _OLD or is_between]
        tensors = {
            f"{name}/{key}": tensor.detach().clone()  # tied factors share storage, which a file cannot
            for name in copies
            for key, tensor in self._model.adapter_tensors(name).items()
        }
        return tensors | {"json": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        assert self._model
        plain = json.loads(state["json"].numpy().tobytes())
        self._steps_done = plain["steps"]
        vars(self._watch).update(plain["watch"])
        if kept := plain["experience"]:
            means = {name: Mean(*mean) for name, mean in kept["figures"].items()}
            self._experience = Experience([Rollout(*each) for each in kept["rollouts"]], kept["advantages"], means)
        for name in self._copies:
            own = {key.partition("/")[2]: value for key, value in state.items() if key.startswith(f"{name}/")}
            _assign(self._model, name, own)

    def run_files(self) -> dict[str, str]:
        return {"samples.jsonl": "".join(self._watch.samples)}


@torch.no_grad()
def _assign(model: Model, name: str, values: Mapping[str, Tensor]) -> None:
    tensors = model.adapter_tensors(name)
    for key, value in values.items():
        tensors[key].copy_(value)


def _check_replayable(model: Model, options: Mapping[str, Any]) -> None:
    decoder = Engine(model).add([model.chat.end_id], model.decoding(**options)).decoder
    if not isinstance(decoder, CanvasDecoder) or "order" not in decoder.supported_options:
        raise LoraKitError(
            "Replay needs a decoder that fills each mask once. Give --decoder confidence and no --choices, or use "
            "--estimator espo."
        )
    if isinstance(decoder, BlockDecoder) and decoder.origin % model.block_size:
        raise LoraKitError(
            "Replay counts blocks from position 0, and this decoder from the prompt's end. Give --decoder confidence, "
            "or use --estimator espo."
        )


@configurable
@takes(ModelSettings, Plan, DataSettings, GRPOSettings, RolloutSettings, GRPOTraining)
def grpo(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    reward: RewardSource | Sequence[RewardSource],
    eval_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[GRPOOptions],
) -> TrainResult:
    """As `lora_kit.train`, on rewards for the model's own answers. `options` are those of `lora-kit grpo`.

    `reward` is one or a list of: a function in TRL's convention, or a name as `--reward` takes.
    """
    rest, rollouts = dict[str, Any](options), decoding_options(RolloutSettings)
    settings, training = GRPOSettings.take_from(rest), take_with_defaults(GRPOTraining, TrainSettings, rest)
    generation = rollouts(**take_with_defaults(rollouts, decoding_options(GenerationSettings), rest))
    if (count := training["batch_size"] * settings.group_size) > _MOST_ROLLOUTS:
        raise LoraKitError(
            f"--batch-size and --group-size make {count:,} rollouts a step, over the limit of {_MOST_ROLLOUTS:,}. "
            "Lower one."
        )
    objective = GRPO(Rewards(reward, settings.reward_weights), settings, generation, os.fspath(output))
    try:
        return train(
            model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **training | rest
        )
    finally:
        objective.remove_copies()
