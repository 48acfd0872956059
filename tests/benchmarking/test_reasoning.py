"""Stop strings and metrics apply to what follows an answer's reasoning."""

import json

import pytest
from lm_eval.api.instance import Instance

import lora_kit
from local_tasks import write_task
from lora_kit_lm_eval import LoraKitLM, benchmark
from parrots import TAGS, script, write_reasoner
from support import cli, load, read_rows, write_rows

pytestmark = pytest.mark.xdist_group("lm-eval")  # which takes seconds to import


@pytest.fixture
def says(toys, tmp_path, monkeypatch):
    """A toy that the real engine makes write a given text."""

    def make(text, tags="think", prompt_opens=False):
        script(monkeypatch, lambda _: text)
        return LoraKitLM(load(write_reasoner(toys("llama"), tmp_path / "toy", tags, prompt_opens)))

    return make


def ask(lm, until, length=64):
    prompt = lm.apply_chat_template([{"role": "user", "content": "2+2?"}])
    (text,) = lm.generate_until([Instance("generate_until", {}, (prompt, {"until": until, "max_gen_toks": length}), 0)])
    return text, lm.get_model_info()["lora_kit"]["counts"]


@pytest.mark.parametrize(
    ("text", "template", "stop", "wanted"),
    [
        ("<think>\nadd\n</think>\n\n4\nmore", ["think"], "\n", "4"),
        ("<think>add</think>\n4\nmore", ["think"], "\n", "4"),
        ("<think>add</think> 4", ["think"], "Q:", "4"),
        ("<think>Q: 5?</think>4Q: 6", ["think"], "Q:", "4"),
        ("\n<think>add</think>4", ["think"], "\n", "4"),
        ("<think>add</think>4h", ["think"], "h", "4"),
        ("<think>\n\n</think>\n\n4", ["think"], "\n", "4"),
        ("<think>add</think>\n\n    return 4\ndef", ["think"], "\ndef", "    return 4"),
        ("<think>add</think>4<|pause|>2", ["think"], "\n", "42"),
        ("<think>add</think>4<|pause|>2", ["think"], "<|pause|>", "4"),
        ("add\n</think>\n\n4\nmore", ["think", True], "\n", "4"),
        ("\n</think>\n\n4\nmore", ["think", True], "\n", "4"),
        ("<|channel>thought\nadd\n<channel|>4\nmore", ["channel"], "\n", "4"),
        ("<|channel>thought\n<channel|>4", ["channel"], "Q:", "4"),
        ("<|channel>thought\nadd\n<channel|>4u", ["channel"], "u", "4"),
        ("add\n<channel|>4\nmore", ["channel", True], "\n", "4"),
        ("\nnone", ["think"], "\n", ""),
    ],
)
def test_the_answer_follows_the_reasoning(text, template, stop, wanted, says):
    found, counts = ask(says(text, *template), [stop])
    assert (found, counts["answers"], counts["cut_off_answers"]) == (wanted, 1, 0)


def test_an_answer_without_reasoning_keeps_its_space_and_stops_early(says, monkeypatch):
    lm, calls = says(" 4\nand a </think> 5"), []
    answer_all = lora_kit.answer_all
    monkeypatch.setattr(lora_kit, "answer_all", lambda *given: calls.append(given) or answer_all(*given))
    text, counts = ask(lm, ["\n"])
    assert (text, counts["passes"], len(calls)) == (" 4", len(lm.tok_encode(" 4\n", False)), 1)


def test_an_answer_that_runs_on_after_its_stop_string_is_not_cut_off(says):
    text, counts = ask(says("<think>\na</think>4\n" + "x" * 64), ["\n"])
    assert (text, counts["cut_off_answers"]) == ("4", 0)


@pytest.mark.parametrize("tags", TAGS)
@pytest.mark.parametrize("prompt_opens", [False, True])
def test_an_answer_that_is_cut_off_while_reasoning_is_empty_and_announced(tags, prompt_opens, says, caplog):
    opening = "" if prompt_opens else TAGS[tags][0] + "\n"
    text, counts = ask(says(opening + "4\n" * 64, tags, prompt_opens), ["\n"])
    assert (text, counts["cut_off_answers"], counts["cut_off_while_reasoning"]) == ("", 1, 1)
    assert "1 of 1 answers were cut off while reasoning" in caplog.text


def test_an_adapter_that_reasons_scores_as_in_eval(tmp_path):
    sums = [("2+2?", "add", "4"), ("5-2?", "take", "3")]
    lessons = [{"prompt": asked, "completion": f"<think>\n{why}\n</think>\n\n{answer}"} for asked, why, answer in sums]
    rows = [{"prompt": asked, "answer": answer} for asked, _, answer in sums]
    toy, parrot, path = lora_kit.init("causal-lm", tmp_path / "toy"), tmp_path / "parrot", tmp_path / "p.jsonl"
    lora_kit.train(toy, lessons, parrot, steps=100, lr=1e-2, batch_size=2, modules_to_save="head")
    generation = {"until": ["\n"], "max_gen_toks": 40}
    folder = write_task(tmp_path / "tasks", "sums", "write", rows, doc_to_text="prompt", generation_kwargs=generation)
    results = benchmark(parrot, "sums", include_path=folder, apply_chat_template=True, predictions=path)
    evaluated = json.loads(cli("eval", parrot, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--json").out)
    assert results["scores"][0]["value"] == evaluated["exact_match"] == 1
    kept = [(line["reasoning"], line["resps"]) for line in read_rows(path)]
    assert kept == [([why], [[answer]]) for _, why, answer in sums]
