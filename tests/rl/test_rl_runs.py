"""`grpo` and `distill` as users run them."""

import asyncio
import json
import re

import numpy as np
import pytest

import lora_kit
from lora_kit import LoraKitError, Prompt
from lora_kit.scores import Rewards, Scores
from lora_kit_rl import distill, grpo
from lora_kit_rl.rollouts import Rollout
from lora_kit_rl.watching import Watch
from support import base, cli, close, load, read_rows, shared, toy_data, write_rows

SHORT = {"steps": 2, "batch_size": 2, "group_size": 3, "max_new_tokens": 3, "lr": 1e-2, "rank": 2}
WEIGHTS = "adapter_model.safetensors"


def low_ids(completion_ids, **_):
    return [np.mean(np.array(ids) < 100) + sum(ids) * 1e-6 for ids in completion_ids]


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"say {n}", "level": n} for n in range(4)])


def test_it_learns_and_keeps_the_best(data, tmp_path):
    options = SHORT | {"steps": 12, "group_size": 8, "eval_every": 4, "rank": 8}
    run = grpo(base("dream"), data, tmp_path / "run", reward=low_ids, eval_data=data, **options)
    rewards = {line["step"]: line["eval_reward"] for line in run.metrics if "eval_reward" in line}
    assert np.mean([line["reward"] for line in run.metrics[-3:]]) > run.metrics[0]["reward"] + 0.25
    assert load(run.output / "best").notes["default"].training["trained_steps"] == max(rewards, key=rewards.get)
    logged = (
        "loss reward_std rewards/low_ids/std frac_reward_zero_std clip_ratio completions/mean_length rollout_seconds"
    )
    assert set(logged.split()) < run.metrics[0].keys()
    assert {line["step"] for line in read_rows(run.output / "samples.jsonl")} == set(range(1, 13))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llada", {"estimator": "diffu-grpo", "cache": "dual"}),
        ("llada2", {"estimator": "replay", "checkpointing": True}),
        ("sdar", {"quantize": "nf4"}),
        ("a2d_qwen3", {"backbone": "a2d-block", "estimator": "replay", "decoder": "confidence"}),
        ("fast_dllm", {}),
        ("llada22", {}),
        ("nemotron", {}),
        ("t5", {}),
        ("bert", {}),
    ],
)
def test_backbones(name, options, data, toys, tmp_path):
    run = grpo(toys(name), data, tmp_path / "run", reward=low_ids, **SHORT | {"steps": 1} | options)
    assert run.metrics[0]["grad_norm"] > 0


def test_resuming_between_updates_is_bit_identical(data, tmp_path):
    asked = []

    def noisy(prompts, completion_ids):
        asked.append(prompts[::3])
        return low_ids(completion_ids)

    options = SHORT | {"reward": noisy, "steps": None, "updates": 3, "beta": 0.1, "dropout": 0.1}
    whole = grpo(base("dream"), data, tmp_path / "whole", **options)
    assert sorted(asked[0] + asked[1]) == [f"say {n}" for n in range(4)] and len(whole.metrics) == 6
    assert whole.metrics[0]["kl"] == 0 < whole.metrics[1]["kl"] and list(whole.model.notes) == [None, "default"]
    for stop in (2, 3, 6):
        grpo(
            base("dream"),
            data,
            tmp_path / "parts",
            resume=True,
            callbacks=[lambda _, x, n=stop: x["step"] == n],
            **options,
        )
    assert asked[2:] == asked[:2], "No rollouts are made twice."
    for name in (WEIGHTS, "samples.jsonl"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_step_without_signal_changes_nothing(data, tmp_path):
    def at_first(completion_ids, trainer_state):
        return [each * (not trainer_state.global_step) for each in low_ids(completion_ids)]

    run = grpo(base("dream"), data, tmp_path / "run", reward=at_first, save_every=1, weight_decay=1, **SHORT)
    close(*(load(folder).adapter_tensors() for folder in (run.output / "checkpoints").iterdir()), 0)
    assert [line["frac_reward_zero_std"] for line in run.metrics] == [0, 1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("[1 / (n - 2) for n in level]", r"'mine' raised ZeroDivisionError.* at line 2.*prompts.jsonl\D+3"),
        ("__import__('sys').exit(3)", "'mine' raised SystemExit"),
        ("[float('inf') if n == 2 else 0 for n in level]", r"'mine' returned inf for prompts.jsonl\D+3"),
        ("[1]", "'mine' returned 1 values for 8 answers.*prompts.jsonl"),
    ],
)
def test_a_faulty_reward_loses_nothing(fault, message, data, tmp_path):
    file, out = tmp_path / "rewards.py", tmp_path / "run"
    function = "def mine(level, trainer_state, **_):\n    return {} if trainer_state.global_step else level"
    file.write_text(function.format(fault))
    options = "--steps 2 --batch-size 4 --group-size 2 --max-new-tokens 1 --reward-weights 1,2 --reward regex:a,b"
    said = cli(
        "grpo",
        base("dream"),
        "--data",
        data,
        "--output",
        out,
        *options.split(),
        "--reward",
        f"{file}:mine",
        succeeds=False,
    )
    assert re.search(f"{message}.*saved after step 1", " ".join(said.err.split()))
    file.write_text(function.format("level"))
    assert "Resuming after step 1" in cli("grpo", "--config", out / "config.toml", "--resume").err


def test_rewards_are_called_as_trl_calls_them(tmp_path):
    chat = [{"role": "user", "content": "b"}]
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a", "nums": [1, 2]}, {"prompt": chat, "Target": 3.5, "answer": ["x"]}]
    )
    model, got = load(), {}

    async def slow(log_metric, log_extra, **keywords):
        await asyncio.sleep(0)
        got.update(keywords), log_metric("mine", 2), log_metric("step", 3), log_extra("note", ["x", "y"])
        return [None, 2]

    rewards = Rewards([slow, lambda completions: [None, 1.5]], [0.5, 2])
    reading = lora_kit.commands.ReadSettings()
    prompts = list(lora_kit.Prompts(model, [rows], reading, check=lambda row: rewards.check(model, row)))
    scores = rewards.score(model, prompts, [Rollout(text, [7], 1, False, [], []) for text in "xy"], global_step=5)
    assert got.pop("trainer_state").global_step == 5 and np.isnan(scores.total[0]) and scores.total[1] == 4
    assert got == {
        "prompts": ["a", chat],
        "completions": ["x", [{"role": "assistant", "content": "y"}]],
        "completion_ids": [[7], [7]],
        "nums": [[1, 2], None],
        "Target": [None, 3.5],
        "answer": [None, ["x"]],
    }
    assert (scores.metrics, scores.extras) == ({"mine": [2], "logged/step": [3]}, {"note": ["x", "y"]})


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        ("exact", "yes", " yes\n", "yes."),
        ("number", "3 + 4\n#### 1,200", "2 make 1200.0.", "1200 or 2"),
        ("math", r"\frac{1}{2}", r"So $\boxed{0.5}$", r"$\frac{1}{3}$"),
        ("math", r"2\sqrt{2}", r"\sqrt{8}", "2"),
        ("math", "3", "The answer is 3.", r"3\pi"),
        ("math", "2^{10}", "2^{10}", "2"),
        ("math", "x+1", "1 + x", "1"),
        ("math", r"\$18.90", "18.9", "18"),
        ("regex:^<a>\n.*?\n</a>\n$", None, "<a>\n1\n</a>\n", "<a>1</a>"),
        (r"regex:<a>.+</a>", None, "<a>1\n2</a>", "<a>1</a> more"),
    ],
)
def test_built_in_rewards(name, reference, right, wrong):
    row = Prompt("row 1", [{"role": "user", "content": "?"}], None, [1], None, references=(reference,))
    rollouts = [Rollout(text, [], 1, False, [], []) for text in (right, wrong)]
    assert Rewards(name, None).score(load(), [row] * 2, rollouts).total.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dream", {"reward": "exact"}, "ends in no answer to compare with"),
        ("dream", {"reward": "exactly"}, "Use: exact, number"),
        ("dream", {"reward": "missing.py:f"}, "Cannot load"),
        ("dream", {"reward": "regex:("}, "not a regular expression"),
        ("dream", {"reward_weights": [1, 2]}, "2 weights for 1 rewards"),
        ("dream", {"temperature": 0}, "--temperature cannot be 0"),
        ("dream", {"max_length": 4}, "leave no room"),
        ("llada2", {"estimator": "replay", "decoder": "editing"}, "fills each mask once"),
        ("dream", {"batch_size": 2**20, "group_size": 2**10}, "1,073,741,824 rollouts a step"),
        ("dream", {"samples": 2}, "--group-size"),
        ("llama", {"estimator": "espo"}, "has exact likelihoods"),
    ],
)
def test_mistakes(name, options, message, data, toys, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        grpo(toys(name), data, tmp_path / "run", **{"reward": low_ids} | SHORT | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("reward", "row", "message"),
    [
        *(("number", {"solution": each}, "one plain number") for each in ("2,5", "(2,6)", "112_3", "2^3", r"5\pi")),
        ("math", {"solution": "First 3, and then we get 4 more"}, "no one mathematical result"),
        ("exact", {"ground_truth": {"target": 3}}, "as text, a number or a list"),
    ],
)
def test_rows_that_would_be_misread_are_refused(reward, row, message, tmp_path):
    with pytest.raises(LoraKitError, match=message):
        grpo(base("dream"), [{"prompt": "a"} | row], tmp_path, reward=reward, dry_run=True)


def test_real_references_are_read_with_no_notice(tmp_path, caplog):
    rows = [
        {"prompt": row["question"], "Solution": row["answer"]} for row in read_rows(shared("data/gsm8k-test-200.jsonl"))
    ]
    assert grpo(base("dream"), rows, tmp_path, reward="number", dry_run=True, max_new_tokens=4).examples == 200
    assert "is not read" not in caplog.text


def test_a_failed_evaluation_is_made_on_resuming_and_no_reward_is_never_best(data, tmp_path):
    def train(at_the_end):
        def reward(completions, trainer_state):
            step, is_held_out = trainer_state.global_step, len(completions) == 4
            return [at_the_end() if step == 3 else None if step == 2 and is_held_out else -5] * len(completions)

        options = SHORT | {"steps": 3, "eval_every": 1, "eval_data": data}
        return grpo(base("dream"), data, tmp_path / "run", reward=reward, resume=True, **options)

    with pytest.raises(LoraKitError, match="saved after step 3"):
        train(lambda: 1 / 0)
    assert load(tmp_path / "run/best").notes["default"].training["trained_steps"] == 1
    run = train(lambda: -4)
    assert [line.get("eval_reward") for line in run.metrics] == [-5, None, -4] and run.best_step == 3
    assert load(tmp_path / "run/best").notes["default"].training["trained_steps"] == 3


def test_shown_answers_have_the_system_prompt(data, tmp_path):
    run = grpo(base("dream"), data, tmp_path / "run", reward=low_ids, system="Be brief.", show_answers=1, **SHORT)
    shown = [run.metrics[-1]["eval_answers"][0]["answer"]]
    assert shown == run.model.generate(["say 0"], system="Be brief.") != run.model.generate(["say 0"])


def test_the_old_policy_is_the_one_that_made_the_rollouts(data, tmp_path):
    weights, old = [], []

    def note(model, _):
        weights.append({key: value.clone() for key, value in model.adapter_tensors().items()})
        old.append({key: value.clone() for key, value in model.adapter_tensors("grpo-old").items()})

    grpo(base("dream"), data, tmp_path / "run", reward=low_ids, callbacks=[note], **SHORT | {"steps": 4, "updates": 2})
    close(old[3], weights[1], 0)
    assert any((old[3][key] != old[1][key]).any() for key in old[3])


def test_batches_with_no_signal_are_announced(caplog):
    watch, rows, rollouts = (
        Watch(),
        [Prompt("", [{"content": ""}], None, [], None)] * 2,
        [Rollout("", [], 1, False, [], [])] * 2,
    )
    for step in range(10):
        assert "nothing was learned" not in caplog.text
        watch.see_rollouts(step, rows, rollouts, Scores(np.ones(2), {}, {}, {}), 2)
    assert "nothing was learned" in caplog.text


def test_a_collapse_is_announced_once_and_chance_is_not(monkeypatch):
    said, watch, rng = [], Watch(), np.random.default_rng(0)
    monkeypatch.setattr(lora_kit.commands.log, "warning", said.append)
    rows, rollouts = [Prompt("", [{"content": ""}], None, [], None)] * 32, [Rollout("", [], 1, False, [], [])] * 32
    for step, chance in enumerate([0.5] * 100 + [0.1] * 10):
        assert step > 100 or not said
        watch.see_rollouts(step, rows, rollouts, Scores(1.0 * (rng.random(32) < chance), {}, {}, {}), 4)
    for right in (45, 40, 25):
        watch.see_held_out(Scores(1.0 * (np.arange(100) < right), {}, {}, {}))
        watch.end_evaluation()
    assert len(said) == 2 and "rollouts has collapsed" in said[0] and "from 0.45 to 0.25" in said[1]


def test_distilling_saves_passes_and_records_its_rule(tmp_path):
    data, out = toy_data(tmp_path / "rows.jsonl", 1), tmp_path / "run"
    options = {"steps": 15, "batch_size": 4, "lr": 3e-3, "max_new_tokens": 4, "targets": "all,head"}
    distill(base("llada"), data, out, callbacks=[lambda *_: True], **options)
    printed = cli("distill", "--config", out / "config.toml", "--resume").out
    before, after = map(float, re.search(r"passes +(\S+) +(\S+)", printed).groups())
    assert after < before * 2 / 3 and "exact match" in printed and re.search(r"agreement +1.0+ +1.0+", printed)
    model = load(out)
    assert (model.decoding().entropy_threshold, model.decoding().threshold) == (0.5, None)
    assert model.decoding(steps=4).entropy_threshold is None
    assert lora_kit.evaluate(model, data, draws=1)["passes"] == after
    assert json.loads((out / "round-1/generations.jsonl").read_text().splitlines()[0])["passes"] == 4


def test_backbones_that_do_not_suit_are_refused(data, toys, tmp_path):
    with pytest.raises(LoraKitError, match="needs a likelihood or a bound"):
        grpo(toys("diffusion-gemma"), data, tmp_path / "run", reward=low_ids, **SHORT)
    with pytest.raises(LoraKitError, match="masked-diffusion backbone"):
        distill(toys("llama"), data, tmp_path / "run")
