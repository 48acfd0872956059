"""`eval`: rewards, samples, sweeps, speed and the base."""

import itertools
import json
import math

import numpy as np
import pytest

import lora_kit
from lora_kit import LoraKitError
from lora_kit.builtin.evaluation.measuring import best_of
from parrots import script
from support import base, cli, load, randomize, read_rows, toy_data, write_rows

QUICK = {"max_new_tokens": 4, "draws": 1}


@pytest.fixture
def data(tmp_path):
    return toy_data(tmp_path / "rows.jsonl", 3)


def test_rewards_on_rows_with_only_a_prompt(tmp_path):
    rows, out = [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 3}, {"prompt": "c"}], tmp_path / "out.jsonl"

    def own(n):
        return n

    found = lora_kit.evaluate(load(), rows, reward=[own], reward_weights=[2], predictions=out, **QUICK)
    assert (found["reward"], found["rewards"], found["examples_without_reward"]) == (4, {"own": 2}, 1)
    assert found["reward_stderr"] == 2 and found.keys().isdisjoint(["loss", "exact_match"])
    lines = read_rows(out)
    assert [line["reward"] for line in lines] == [2, 6, None]
    assert found["tokens_per_second"] * found["seconds"] == pytest.approx(sum(line["tokens"] for line in lines))
    with pytest.raises(LoraKitError, match="Or give --reward"):
        lora_kit.evaluate(load(), rows)


def test_written_answers_have_their_tokens_and_passes(data, tmp_path):
    cli("generate", base("dream"), "--data", data, "--output", tmp_path / "out", "--max-new-tokens", 6, "--steps", 2)
    lengths = map(
        len,
        load().generate_ids(
            [load().chat.encode([{"role": "user", "content": row["prompt"]}]) for row in read_rows(data)],
            max_new_tokens=6,
            steps=2,
        ),
    )
    assert [(row["tokens"], row["passes"]) for row in read_rows(tmp_path / "out")] == [(n, 2) for n in lengths]


def test_best_of_k_is_the_mean_over_all_subsets():
    scores = np.random.default_rng(0).random(6)
    for k in range(1, 7):
        assert best_of(scores, k) == pytest.approx(np.mean(list(map(max, itertools.combinations(scores, k)))))
    assert best_of(1.0 * (np.arange(2000) < 3), 1000) == pytest.approx(
        1 - math.comb(1997, 1000) / math.comb(2000, 1000)
    )


@pytest.mark.parametrize("how", [{"extract": "number"}, {"reward": "number"}])
def test_pass_at_k_and_the_majority(how, toys, monkeypatch):
    said = {"one?": iter(["0.5", "1/2", "3", "4"]), "two?": iter(["none", "none", "7", "8"])}
    script(monkeypatch, lambda prompt: next(next(own for key, own in said.items() if key in prompt)))
    rows = [{"prompt": "one?", "answer": ".5"}, {"prompt": "two?", "answer": "7"}]
    found = lora_kit.evaluate(toys("llama"), rows, samples=4, temperature=1, max_new_tokens=8, **how)
    assert found["pass_at_k"] == pytest.approx({"1": 3 / 8, "2": (5 / 6 + 1 / 2) / 2, "4": 1})
    assert found["majority"] == (1 + 1 / 2) / 2  # the second is a tie


def test_a_sweep_loads_once_and_equals_single_runs(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "eval", base("dream"), "--data", data, "--max-new-tokens", 4, "--draws", 1, "--reward", "regex:.*[a-m].*"
    sweep = "--sweep", "steps=1,2,default", "--sweep", "end-penalty=0,5"
    said = cli(*words, *sweep, "--json", "--predictions", "out.jsonl")
    points = json.loads(said.out)["sweep"]
    assert said.err.count("Loading the weights") == 1 and (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert [tuple(each["options"].values()) for each in points] == list(itertools.product([1, 2, None], [0, 5]))
    assert [each["passes"] for each in points[1::2]] == [1, 2, 4] and len(read_rows(tmp_path / "out.jsonl")) == 18
    alone = json.loads(cli(*words, "--steps", 2, "--end-penalty", 5, "--json").out)
    assert all(alone[name] == points[3][name] for name in ("reward", "exact_match", "tokens", "decoding"))
    assert "steps=default end_penalty=5" in cli(*words, *sweep).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": "treshold=0.5"}, "Did you mean 'threshold'"),
        ({"sweep": "threshold=0.5,7"}, "--threshold cannot be '7'"),
        ({"sweep": "threshold"}, "needs a list of values"),
        ({"sweep": {"steps": [1]}, "steps": 2}, "given twice"),
        ({"sweep": {"seed": range(10**9)}}, "over 1,000 combinations"),
        ({"sweep": "steps=1", "plot": "a.pdf"}, "PNG"),
        ({"plot": "a.png"}, "Give that too"),
        ({"compare_base": True}, "needs an adapter"),
    ],
)
def test_mistakes(options, message, data):
    with pytest.raises(LoraKitError, match=message):
        lora_kit.evaluate(base("dream"), data, **options)


@pytest.mark.parametrize(
    ("toy", "options"),
    [
        ("dream", {}),
        ("dream", {"add_tokens": "say,now", "template": "plain"}),
        ("llama", {"backbone": "block-diffusion"}),
        ("llama", {"backbone": "diffusion", "add_tokens": "say"}),
    ],
)
def test_the_base_is_the_model_that_tuning_began_with(toy, options, toys, data, tmp_path):
    model = load(toys(toy), **options)
    model.add_adapter()
    randomize(model).save_adapter(tmp_path / "tuned")
    out = tmp_path / "out.jsonl"
    alone = lora_kit.evaluate(toys(toy), data, predictions=out, **QUICK)
    wanted = [row["prediction"] for row in read_rows(out)]
    for tuned in (model, tmp_path / "tuned"):
        found = lora_kit.evaluate(tuned, data, compare_base=True, predictions=out, threshold=0.9, **QUICK)
        assert found["loss"] != found["base"]["loss"] == alone["loss"]
        assert [row["prediction"] for row in read_rows(out) if row["model"] == "base"] == wanted
        assert (found["loss_kind"], found["base"]["loss_kind"]) == ("bound", "exact" if toy == "llama" else "bound")
    assert model.active_adapter == "default"


def test_a_bound_and_an_exact_loss_have_their_own_labels(toys, data, tmp_path):
    model = load(toys("llama"), backbone="diffusion")
    model.add_adapter()
    model.save_adapter(tmp_path / "tuned")
    options = "--compare-base", "--max-new-tokens", 2, "--sweep", "steps=1,2", "--plot", tmp_path / "a.png"
    said = cli("eval", tmp_path / "tuned", "--data", data, *options)
    lines = [line.split() for line in said.out.splitlines() if line.startswith(("loss", "base"))]
    assert [line[:2] for line in lines] == [["loss", "(upper"], ["loss", "(exact)"], ["base", "-"]]
    assert lines[0][-1] == lines[1][-2] == "-" and "The base runs as causal-lm, without --steps" in said.err


@pytest.mark.parametrize("change", ["model-config", "tokenizer", "tools"])
def test_resuming_never_mixes_answers(change, toys, tmp_path):
    rows = [{"prompt": f"say {n}", "tools": [{"name": "f", "parameters": {}}]} for n in range(3)]
    data, out, config = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl", tmp_path / "config.json"
    words = "generate", toys("llama"), "--data", data, "--output", out, "--max-new-tokens", 2, "--resume"
    cli(*words)
    cli(*words)
    config.write_text('{"rms_norm_eps": 0.5}')
    write_rows(data, [*rows, rows[0]] if change != "tools" else [rows[0], rows[1] | {"tools": []}, *rows[2:], rows[0]])
    options = {"model-config": ("--model-config", config), "tokenizer": ("--tokenizer", base("llada2"))}.get(change, ())
    assert change in cli(*words, *options, succeeds=False).err and len(read_rows(out)) == 3
    write_rows(data, [*rows, rows[0]])
    assert "Resuming after 3" in cli(*words).err


@pytest.mark.parametrize("reward", [["exact", "number"], lambda completions: [c.endswith("7") for c in completions]])
def test_samples_vote_by_their_result(reward, toys, monkeypatch):
    said = iter(["a so 7", "b so 7", "c so 7", "it is 9", "it is 9"])
    script(monkeypatch, lambda _: next(said))
    options = {"samples": 5, "temperature": 1, "max_new_tokens": 20}
    found = lora_kit.evaluate(toys("llama"), [{"prompt": "q", "answer": 7}], reward=reward, **options)
    assert found["majority"] == 1
    assert found["exact_match"] == pytest.approx(0 if callable(reward) else 0.6)


CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "So\n#### 2"}]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": CHAT, "reference": "page 9"}, {}),
        ({"messages": CHAT, "answer": "2"}, {"extract": "#### (.*)"}),
        ({"question": "q", "prompt": "Solve: q", "answer": "2"}, {"extract": "number"}),
        (
            {"problem": "q", "solution": "1+1=2", "answer": "2", "messages": CHAT, "prompt": CHAT[:1]},
            {"reward": "number"},
        ),
        ({"prompt": "q"}, {"reward": lambda trainer_state: [trainer_state.num_train_epochs]}),
    ],
)
def test_a_right_answer_scores_on_rows_with_several_columns(row, options, toys, monkeypatch):
    script(monkeypatch, lambda _: CHAT[1]["content"])
    found = lora_kit.evaluate(toys("llama"), [row], max_new_tokens=20, **options)
    assert found["reward" if "reward" in options else "exact_match"] == 1


def test_one_token_may_take_passes_for_all_of_its_block():
    engine = lora_kit.Engine(model := load("sdar"))
    options = {"max_new_tokens": 1, "order": "random", "end_penalty": 99}
    made = [engine.add([5] * model.block_size, seed=seed, **options) for seed in range(16)]
    list(engine.run())
    assert max(each.passes for each in made) == model.block_size
