"""`lora-kit benchmark` gives what lm-eval's own `hf` backend does, request by request."""

from pathlib import Path

import pytest
import transformers
import yaml

from local_tasks import KINDS, compare, responses, write_task
from lora_kit_lm_eval import benchmark
from support import load, read_rows, shared

pytestmark = pytest.mark.xdist_group("lm-eval")  # which takes seconds to import
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _offline_and_quick(monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("lm_eval.models.huggingface.HFLM.get_model_info", lambda _: {})  # asks the Hub


def both(source, folder, names, max_length=None, **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, path = load(source), folder.parent / "predictions.jsonl"
    ours = benchmark(model, names, include_path=folder, predictions=path, max_length=max_length, **options)
    # As its file says. AutoTokenizer leaves out SmolLM2's step for digits, and so splits "a  2" differently.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model.source.folder)
    theirs = lm_eval.simple_evaluate(
        model=HFLM(str(model.source.folder), tokenizer=tokenizer, device="cpu", dtype="float32", max_length=max_length),
        tasks=names,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        system_instruction=options.pop("system", None),
        **options,
    )
    samples = [sample | {"task": task} for task, some in theirs["samples"].items() for sample in some]
    differences, flags, answers = compare(responses(read_rows(path)), responses(samples))
    print(f"{len(differences)} likelihoods within {max(differences):.1e}; {sum(answers)} of {len(answers)} answers")
    assert max(differences) < 1e-3 and all(flags) and answers and all(answers)
    for score in ours["scores"]:
        wanted = theirs["results"][score["task"]][f"{score['metric']},{score['filter']}"]
        assert score["value"] == pytest.approx(wanted, abs=1e-4)
    return ours


@pytest.mark.parametrize("max_length", [None, 20])
def test_a_toy(max_length, toys, tmp_path, caplog):
    for kind in KINDS:
        folder = write_task(tmp_path / "tasks", kind, kind)
    ours = both(toys("llama"), folder, list(KINDS), max_length, num_fewshot=1)
    cut = [run["truncated_prompts"] for run in ours["runs"]]
    assert cut == ([15, 5, 0, 5] if max_length else [0] * 4)
    assert ("15 of 15 prompts lose up to" in caplog.text) == bool(max_length)


@pytest.mark.slow
def test_an_encoder_decoder(toys, tmp_path):
    for kind in KINDS:
        folder = write_task(tmp_path / "tasks", kind, kind)
    # Without `max_length`, `hf` lets an encoder-decoder's answer be longer by the length of its prompt.
    write_task(folder, "write", "write", generation_kwargs={"until": ["e"], "max_gen_toks": 8, "max_length": 9})
    both(toys("t5"), folder, list(KINDS), 64)


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "tokens", "options"),
    [
        (1, 8, {"num_fewshot": 0, "apply_chat_template": True}),
        (12, 32, {"num_fewshot": 1}),
        (4, 32, {"num_fewshot": 1, "apply_chat_template": True, "system": "Be brief."}),
    ],
    ids=["short", "plain", "chat"],
)
def test_smollm2_on_gsm8k(rows, tokens, options, tmp_path):
    import lm_eval

    test, train = (read_rows(shared(f"data/gsm8k-{name}.jsonl")) for name in ("test-200", "train-2000"))
    test, train, folder = test[:rows], train[:50], tmp_path / "tasks"
    for row in (*test, *train):
        right = int(row["answer"].rpartition("#### ")[2].replace(",", ""))
        row["choices"] = [str(right), str(right + 1), str(right * 10)]
    config = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
    config["generation_kwargs"]["max_gen_toks"] = tokens
    write_task(folder, "gsm8k", config, test, train)
    for kind in ("choose", "continue", "read"):
        write_task(folder, kind, kind, test, train)
    both(SMOLLM, folder, ["gsm8k", "choose", "continue", "read"], **options)
