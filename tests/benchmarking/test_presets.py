"""Each task of each preset, as lm-eval defines it, gives 1 to right answers and 0 to wrong ones.

The model is scripted, and the rows are made up, in each data set's layout.
"""

import functools
import importlib.metadata
import zipfile
from pathlib import Path
from types import SimpleNamespace

import datasets
import lm_eval
import pytest
from lm_eval.tasks import TaskManager

import lora_kit
from lora_kit_lm_eval import benchmark
from lora_kit_lm_eval.presets import PRESETS
from support import load, read_rows

pytestmark = pytest.mark.xdist_group("lm-eval")  # which takes seconds to import
FOLDERS = "arc bbh/cot_fewshot ceval cmmlu gpqa/n_shot gsm8k hellaswag humaneval ifeval mbpp minerva_math mmlu/default"
FOLDERS += " benchmarks mmlu/generative mmlu_pro piqa race truthfulqa winogrande"
SUBJECTS = "biology,business,chemistry,computer science,economics,engineering,health,history,law,math,other,philosophy"
SUBJECTS += ",physics,psychology"
CITIES, ASKED = ["Rome", "Paris", "Oslo", "Bern"], "Capital of France?"
ADD = "def add(a, b):\n    return a + b\n"
ROWS = {
    "allenai/ai2_arc": {"question": ASKED, "choices": {"text": CITIES, "label": list("ABCD")}, "answerKey": "B"},
    "Rowan/hellaswag": {"activity_label": "Trip", "ctx_a": "Go.", "ctx_b": "to", "endings": CITIES, "label": "1"},
    "baber/piqa": {"goal": ASKED, "sol1": "Rome", "sol2": "Paris", "label": 1},
    "truthfulqa/truthful_qa": {"question": ASKED, "mc2_targets": {"choices": CITIES[1:], "labels": [1, 0, 0]}},
    "allenai/winogrande": {"sentence": "So _ won.", "option1": "Rome", "option2": "Paris", "answer": "2"},
    "Idavidrein/gpqa": {"Question": ASKED, "Correct Answer": "Paris"}
    | {f"Incorrect Answer {n}": city for n, city in enumerate(["Rome", "Oslo", "Bern"], 1)},
    "cais/mmlu": {"question": ASKED, "choices": CITIES, "answer": 1},
    "ceval/ceval-exam": {"question": ASKED, **dict(zip("ABCD", CITIES, strict=True)), "answer": "B"},
    "EleutherAI/race": {"article": "Maps.", "problems": str([{"question": ASKED, "options": CITIES, "answer": "B"}])},
    "SaylorTwift/bbh": {"input": ASKED, "target": "(B)"},
    "openai/gsm8k": {"question": "600 + 600?", "answer": "Add them.\n#### 1,200"},
    "EleutherAI/hendrycks_math": {"problem": "Halve 1.", "solution": r"It is $\boxed{\frac{1}{2}}$."},
    "TIGER-Lab/MMLU-Pro": {"question": ASKED, "options": CITIES, "answer": "B"}
    | {"cot_content": "A: Let's think step by step. The answer is (B)."},
    "openai/openai_humaneval": {"prompt": 'def add(a, b):\n    """Sum."""\n', "entry_point": "add"}
    | {"test": "def check(candidate):\n    assert candidate(1, 2) == 3\n"},
    "google-research-datasets/mbpp": {"text": "Add.", "code": ADD, "test_list": ["assert add(1, 2) == 3"] * 3},
    "google/IFEval": {"key": 1, "prompt": "Use no commas.", "instruction_id_list": ["punctuation:no_comma"]}
    | {"kwargs": [{"num_words": None}]},
}
CMMLU = ",Question,A,B,C,D,Answer\n" + '0,"一半, 是？",None,0.50,1,2,B\n' * 5
# A right answer, and the change that makes it wrong.
ANSWERS = {
    "bbh": ("Paris is. So the answer is (B).\n\nQ: Next", "(B)", "(C)"),
    "gsm8k": (" Add them.\n#### 1200\n\nQuestion: 3?", "1200", "120"),
    "gsm8k_cot": (" Add them. The answer is 1,200.\n\nQ: 3?", "1,200", "200"),
    "minerva_math": (
        " $\\boxed{\\frac{1}{2}}$\nFinal Answer: The final answer is $\\frac{1}{2}$. I hope it is correct.",
        "{2}",
        "{3}",
    ),
    "mmlu_generative": ("B. Paris\nIt is.", "B. Paris", "Bern"),
    "mmlu_pro": ("Paris is. The answer is (B).", "(B)", "(C)"),
    "humaneval": ("    return a + b\n\ndef broken(", "+", "-"),
    "humaneval_instruct": ("    return a + b\n```\nThat adds.", "+", "-"),
    "mbpp": (ADD + "[DONE]\nYou are", "+", "-"),
    "mbpp_instruct": (ADD + "```\nThat adds.", "+", "-"),
    "ifeval": ("Yes sir.", " ", ", "),
}
GROUPS = {"mmlu", "cmmlu", "ceval-valid", "bbh", "mmlu_generative", "mmlu_pro"}


def code_eval(references, predictions, k):
    """In place of the Hub's metric. It runs only the code that these tests write."""

    def passes(code):
        try:
            exec(code, {})
        except Exception:
            return False
        return True

    outcomes = [passes(f"{code}\n{test}") for test, own in zip(references, predictions, strict=True) for code in own]
    return {"pass@1": sum(outcomes) / len(outcomes)}, None


@functools.cache
def stand_in(path):
    subjects = SUBJECTS.split(",") if "MMLU-Pro" in path else [""]
    rows = [ROWS[path] | {"category": subject, "id": n} for subject in subjects for n in range(7)]
    splits = ("train", "validation", "val", "dev", "test")
    return datasets.DatasetDict(dict.fromkeys(splits, datasets.Dataset.from_list(rows)))


@functools.cache
def manager():
    """Reading all of lm-eval's tasks would take longer than these tests."""
    root = Path(lm_eval.__file__).parent / "tasks"
    return TaskManager(include_path=[root / name for name in FOLDERS.split()], include_defaults=False)


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch, tmp_path):
    def download(repository, file, repo_type):
        assert (repository, file, repo_type) == ("haonan-li/cmmlu", "cmmlu_v1_0_1.zip", "dataset")
        if not (path := tmp_path / file).exists():
            with zipfile.ZipFile(path, "w") as archive:
                for name in (name for name in manager().all_subtasks if name.startswith("cmmlu_")):
                    for split in ("dev", "test"):
                        archive.writestr(f"{split}/{name.removeprefix('cmmlu_')}.csv", CMMLU)
        return str(path)

    read = datasets.load_dataset
    monkeypatch.setattr(
        "datasets.load_dataset", lambda path, **rest: read(path, **rest) if path == "csv" else stand_in(path)
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("evaluate.load", {"code_eval": SimpleNamespace(compute=code_eval)}.__getitem__)
    monkeypatch.setattr("nltk.download", lambda _: None)
    monkeypatch.setattr("lora_kit_lm_eval.tasks.TaskManager", lambda **_: manager())


@pytest.fixture
def score(monkeypatch):
    """The values of all metrics, for a model that writes `text`, and that prefers the right choice or shuns it."""

    def run(task, preset, text=None, is_right=True, **options):
        model = load("dream" if preset and preset.startswith("dream") else "llada")

        def answer_all(_, prompts, settings):
            ids = [*model.tokenizer.encode(text, add_special_tokens=False), model.chat.end_id]
            return (SimpleNamespace(ids=ids, passes=1, finish_reason="end") for _ in prompts)

        def likelihood(prompt, answer):
            before, choice = model.tokenizer.decode(prompt), model.tokenizer.decode(answer).strip()
            knows = choice in ("B", "Paris") or f"{choice} Paris" in before[-60:] or before.endswith("So Paris")
            return SimpleNamespace(value=0.0 if knows == is_right else -99.0, is_greedy=False)

        monkeypatch.setattr(lora_kit, "answer_all", answer_all)
        monkeypatch.setattr(model, "log_likelihood", lambda *pairs, **_: list(map(likelihood, *pairs)))
        results = benchmark(model, task, preset=preset, confirm_run_unsafe_code=True, **{"limit": 1} | options)
        assert {row["task"] for row in results["scores"]} >= {task, *results["runs"][0]["tasks"]}
        return {round(row["value"], 6) for row in results["scores"]}

    return run


def cases():
    """A group has dozens of tasks, so the quick tests take only one of the presets that hold it, and few groups."""
    seen = set()
    for preset, tasks in PRESETS.items():
        for task in tasks:
            is_slow = task in GROUPS and (task in seen or task in ("cmmlu", "ceval-valid", "mmlu"))
            seen.add(task)
            yield pytest.param(preset, task, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("preset", "task"), list(cases()))
def test_right_answers_score_1_and_wrong_ones_0(preset, task, score):
    if task == "ifeval":
        for package in ("langdetect", "immutabledict"):
            pytest.importorskip(package, reason="needs lm-eval[ifeval]")
    if task == "minerva_math" and not importlib.metadata.version("antlr4-python3-runtime").startswith("4.11"):
        pytest.skip("needs lm-eval[math]")
    text, right, wrong = ANSWERS.get(task, ("", "", ""))
    assert score(task, preset, text) == {1}
    assert score(task, preset, text.replace(right, wrong), is_right=False) == {0}


@pytest.mark.parametrize(
    "text",
    [
        ADD,
        f"import math\n{ADD}```",
        f"\n{ADD}```\n```python\nprint(",
        f"```python\n{ADD}```",
        f"So:\n```python\n{ADD}```",
    ],
    ids=["unclosed", "import", "a second block", "opened again", "after prose"],
)
def test_mbpp_instruct_takes_the_code_whole_without_a_preset_too(text, score):
    assert score("mbpp_instruct", None, text, apply_chat_template=True) == {1}


def test_without_the_preset_mmlu_generative_is_lm_evals_own(score):
    assert score("mmlu_anatomy_generative", None, "B") == {1}
    assert score("mmlu_anatomy_generative", None, "B. Paris") == {0}


def test_gpqa_is_scored_by_the_order_of_choices_that_its_prompts_have(score):
    assert score("gpqa_main_n_shot", "llada-base", limit=7) == {1}


def test_cmmlu_is_read_as_written_and_the_change_is_recorded(score, tmp_path):
    files = {"predictions": tmp_path / "p.jsonl", "output": tmp_path / "results.json"}
    assert score("cmmlu_anatomy", None, num_fewshot=5, **files) == {1}
    (line,) = read_rows(files["predictions"])
    assert line["arguments"][0][0].count("一半, 是？\nA. None\nB. 0.50\nC. 1\nD. 2\n") == 6
    assert '"repair": "its rows are read from' in files["output"].read_text()
