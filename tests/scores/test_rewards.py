"""The rows and reward files that people have, through `eval` and `grpo`."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lora_kit
from lora_kit import Answer, LoraKitError, Prompts
from lora_kit.commands import ReadSettings
from lora_kit.scores import Rewards
from lora_kit_rl import distill, grpo
from parrots import by_prompt, script
from support import ROOT, base, cli, load, read_rows, write_rows

CASES = ROOT / "tests/cases"
SHORT = {"steps": 1, "batch_size": 2, "group_size": 2, "max_new_tokens": 2, "rank": 2}


def rows_of(case):
    return next((CASES / case).glob("rows.*"))


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("case", "reward", "score"),
    [
        ("number-fraction-rewarded", "number", 0),
        ("number-latex-thousands", "number", 1),
        ("number-sign-lost", "number", 0),
        ("reference-from-trace", "number", 1),
        ("math-reference-misread", "math", 0),
        ("math-tagged-answer", "math", 1),
        ("math-unmarked-answer", "math", 1),
    ],
)
@pytest.mark.xdist_group("math")
def test_eval_best_and_rewards_agree(case, reward, score, toys, monkeypatch, tmp_path):
    script(monkeypatch, by_prompt({row["prompt"]: row["completion"] for row in read_rows(CASES / case / "says.jsonl")}))
    rows, options = rows_of(case), {"max_new_tokens": 40}
    assert lora_kit.evaluate(toys("llama"), rows, reward=reward, **options)["reward"] == score
    if reward == "number":
        assert lora_kit.evaluate(toys("llama"), rows, extract="number", **options)["exact_match"] == score
        options |= {"best": "exact-match", "extract": "number", "eval_data": rows}
    with ThreadPoolExecutor(1) as pool:
        (line,) = pool.submit(grpo, toys("llama"), rows, tmp_path, reward=reward, **SHORT | options).result().metrics
    assert line["reward"] == score and (reward != "number" or line["eval_exact_match"] == score)


@pytest.mark.parametrize(
    ("case", "asked", "references"),
    [
        ("answer-list", "Largest ocean?", ("Pacific", "the Pacific")),
        ("columns-differ-by-case", "Fill the gap in 1204.", ("1234",)),
        ("eval-reference-column", "5 x 5?", ("25",)),
        ("nested-ground-truth", "11 + 4?", ("15",)),
        ("prompt-beside-question", "7 + 5?", ("12",)),
        ("reference-from-trace", "6+6?", ("12",)),
    ],
)
def test_the_reference_is_found(case, asked, references, toys, monkeypatch, tmp_path, caplog):
    first, _ = Prompts(load(), rows_of(case), ReadSettings())
    assert (first.messages[-1]["content"], first.references) == (asked, references)
    assert "is not read" not in caplog.text
    script(monkeypatch, lambda _: references[-1])
    assert lora_kit.evaluate(toys("llama"), rows_of(case), max_new_tokens=20)["exact_match"] == 0.5
    options = SHORT | {"max_new_tokens": 20}
    assert grpo(toys("llama"), rows_of(case), tmp_path, reward="exact", **options).metrics[0]["reward"] == 0.5


@pytest.mark.parametrize(
    ("row", "asked", "references", "notice"),
    [
        ({"problem": "a", "solution": "So 1", "answer": 1}, "a", ("1",), ""),
        ({"question": "a", "answer": "1", "prompt": user("Think. a")}, "Think. a", ("1",), ""),
        ({"Puzzle": "1", "puzzle": "1", "Solution": "2", "solution": "2", "prompt": user("a")}, "a", ("2",), ""),
        ({"prompt": "a", "response": "2", "ground_truth": "1"}, "a", ("2",), "--columns completion=ground_truth"),
        ({"messages": [*user("a"), {"role": "assistant", "content": "2"}], "solution": "1"}, "a", ("1",), "last turn"),
        ({"messages": user("b"), "prompt": user("a"), "answer": "1"}, "a", ("1",), ""),
        ({"messages": user("a"), "answer": 1.5}, "a", ("1.5",), ""),
    ],
)
def test_other_layouts(row, asked, references, notice, caplog):
    model = load()
    caplog.clear()
    (prompt,) = Prompts(model, [row], ReadSettings())
    assert (prompt.messages, prompt.references) == (user(asked), references)
    assert notice in caplog.text if notice else not caplog.text


def test_columns_that_disagree_are_still_refused():
    for row in ({"Grid": 1, "grid": 2, "prompt": "a"}, {"question": "b", "prompt": user("a"), "answer": "1"}):
        with pytest.raises(LoraKitError, match=r"twice|ambiguous"):
            Prompts(load(), [row], ReadSettings())


def test_a_reference_that_is_no_number_is_refused_or_skipped(tmp_path):
    rows, options = rows_of("number-reference-misread"), SHORT | {"reward": "number", "dry_run": True}
    with pytest.raises(LoraKitError, match=r"line 1: the answer '\(2,6\)' does not end in one plain number"):
        grpo(base("dream"), rows, tmp_path, **options)
    assert (
        grpo(base("dream"), [rows, rows_of("number-sign-lost")], tmp_path, skip_bad_rows=True, **options).examples == 2
    )


@pytest.mark.parametrize("template", ["auto", "plain"])
def test_the_start_of_an_answer_is_continued(template, tmp_path):
    model, seen = load(template=template), []
    first, _ = Prompts(model, rows_of("grpo-answer-start"), ReadSettings(), continues=True)
    whole = model.chat.render(read_rows(rows_of("grpo-answer-start"))[0]["prompt"], None, "", False)
    text = model.chat.vocabulary.decode(first.ids)
    assert whole.startswith(text) and text.endswith("Working:\n") and first.references == ()

    def note(prompts, target):
        seen.extend(zip((prompt[-1]["content"] for prompt in prompts), target, strict=True))
        return target

    grpo(model, rows_of("grpo-answer-start"), tmp_path, reward=note, **SHORT)
    assert set(seen) == {("Working:\n", 10), ("Working:\n", 14)}


@pytest.mark.parametrize(
    ("case", "reward", "options", "wanted"),
    [
        ("reward-in-package", "graders/length.py:short", {}, 1),
        ("reward-in-package", "graders.length.short", {}, 1),
        ("reward-in-package", "graders.length:short", {}, 1),
        ("reward-mapped-column", "rewards.py:solved", {"columns": "prompt=task,completion=solution"}, 0.5),
        ("reward-nan-skips", "rewards.py:gradable", {}, 1),
        ("reward-neighbour-shadowed", "rewards.py:graded", {}, 1),
        ("reward-null-key", "rewards.py:within", {}, 1),
        ("reward-run-length", "rewards.py:stricter", {"steps": 4}, -2 * 3 / 4),
    ],
)
def test_reward_files(case, reward, options, wanted, toys, monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(CASES / case)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "evaluate", installed := types.ModuleType("evaluate"))
    script(monkeypatch, lambda _: "12")
    run = grpo(toys("llama"), rows_of(case), tmp_path, reward=reward, **SHORT | {"max_new_tokens": 4} | options)
    assert run.metrics[-1]["reward"] == wanted and sys.modules["evaluate"] is installed
    assert caplog.text.count("that counts as None") == (case == "reward-nan-skips")


def test_files_keep_their_own_neighbours_and_skip_a_heavy_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    lazy = "def f(completions, run_name, step=None):\n    from helper import VALUE\n    return [VALUE + step]"
    files = {"a/r.py": lazy, "a/helper.py": "VALUE = 1", "b/r.py": lazy, "b/helper.py": "VALUE = 2"}
    files |= {"big/__init__.py": "import missing_library", "big/limits.py": "", "big/sub/__init__.py": "VALUE = 7"}
    files["big/sub/math.py"] = "import math\nfrom .. import limits\nfrom . import VALUE\nf = lambda: [math.ceil(VALUE)]"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    rewards = Rewards([*(f"{name}:f" for name in ("a/r.py", "b/r.py", "big/sub/math.py")), "big.sub.math.f"])
    rows = list(Prompts(model := load(), [{"prompt": "a"}], ReadSettings()))
    parts = rewards.score(model, rows, [Answer("", [], 1, "end")], global_step=10).parts
    assert np.concatenate(list(parts.values())).tolist() == [11, 12, 7, 7]


@pytest.mark.parametrize("power", [16, 400, 5000])
def test_an_absurd_reward_is_refused(power):
    with pytest.raises(LoraKitError, match="Return a number within"):
        lora_kit.evaluate(load(), [{"prompt": "a"}], reward=lambda: [10**power], max_new_tokens=1)


@pytest.fixture
def half_right(tmp_path):
    """Four rows, of which the toy answers the first two rightly."""
    prompts = [f"say {n}" for n in range(4)]
    said = load().generate(prompts, max_new_tokens=3)
    rows = [
        {"prompt": prompt, "solution": text + "!" * (n > 1), "n": n}
        for n, (prompt, text) in enumerate(zip(prompts, said, strict=True))
    ]
    return write_rows(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [True, True, False, False]),
        ({"keep_wrong": True}, [True] * 4),
        ({"reward": lambda n: [[0, None, 0.5, 1][each] for each in n]}, [False, True, False, True]),
        ({"reward": lambda n: n, "min_reward": 3}, [False, False, False, True]),
    ],
)
def test_distill_learns_only_right_answers(options, kept, half_right, tmp_path, caplog):
    run = distill(base("dream"), half_right, tmp_path / "run", batch_size=1, max_new_tokens=3, rank=2, **options)
    assert [row["kept"] for row in read_rows(run.output / "round-1/generations.jsonl")] == kept
    assert (run.steps, run.before["exact_match"]) == (sum(kept), 0.5)
    assert ("which are wrong" in caplog.text) == (not all(kept))


def test_distill_with_no_right_answer(half_right, tmp_path):
    options = ["--max-new-tokens", "3", "--rank", "2", "--steps", "1", "--data"]
    said = cli(
        "distill",
        base("dream"),
        *options,
        half_right,
        "--output",
        tmp_path / "a",
        "--reward",
        "regex:x",
        succeeds=False,
    )
    assert "No answer's reward reaches --min-reward 1" in said.err
    free = write_rows(tmp_path / "free.jsonl", [{"prompt": "Greet me.", "completion": "Hello there"}])
    assert (
        "cannot tell right from wrong" in cli("distill", base("dream"), *options, free, "--output", tmp_path / "b").err
    )


def test_distill_says_when_it_lowers_the_score(half_right, tmp_path, caplog):
    run = distill(base("dream"), half_right, tmp_path / "run", steps=2, lr=1.0, max_new_tokens=3)
    assert run.after["exact_match"] < run.before["exact_match"] == 0.5
    assert "The exact match fell from 0.5 to" in caplog.text
