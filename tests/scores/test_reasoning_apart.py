"""Empty blocks of reasoning are dropped, and real ones are kept apart from an answer's text."""

import io

import pytest

import lora_kit
from parrots import script, write_reasoner
from support import cli, load, read_rows, write_rows

CHANNEL = "<|channel>thought\n{}<channel|>4"


@pytest.mark.parametrize(
    ("template", "said", "text", "reasoning", "content"),
    [
        (["think"], "<think>\n\n</think>\n\n4", "4", None, "4"),
        (["channel"], "<think></think>4", "4", None, "4"),
        (["channel"], CHANNEL.format(""), "4", None, "4"),
        (["think", True], "\n</think>\n\n4", "4", None, "4"),
        (["think"], "<thin ice", "<thin ice", None, "<thin ice"),
        (["think"], "<", "<", None, "<"),
        (["think"], "<think>\n3+1\n</think>\n\n4", None, "3+1", "4"),
        (["channel"], CHANNEL.format("3+1\n"), None, "3+1", "4"),
        (["think", True], "3+1\n</think>4", None, "3+1", "4"),
        (["think"], "<think>maybe 4", None, "maybe 4", ""),
        (["channel"], "<|channel>thought\nmaybe 4", None, "maybe 4", ""),
        (["think", True], "maybe 4", None, "maybe 4", ""),
        (["channel", True], "maybe 4", None, "maybe 4", ""),
        (["channel", True], "3+1\n<channel|>4", None, "3+1", "4"),
        (["channel", True], "<channel|>4", "4", None, "4"),
    ],
)
def test_text_stream_and_score(template, said, text, reasoning, content, toys, tmp_path, monkeypatch):
    model = load(write_reasoner(toys("llama"), tmp_path / "toy", *template))
    script(monkeypatch, lambda _: said)
    engine = lora_kit.Engine(model)
    made = engine.add("2+2?", max_new_tokens=60)
    assert "".join(update.text for update in engine.run()) == made.text == (text or said)
    out, rows = tmp_path / "out.jsonl", [{"prompt": "2+2?", "solution": "4"}]
    for extract in (None, "number", r"\d"):
        found = lora_kit.evaluate(model, rows, max_new_tokens=60, extract=extract, predictions=out)
        assert found["exact_match"] == (content == "4")
    (row,) = read_rows(out)
    assert (row["prediction"], row.get("reasoning")) == (made.text, reasoning)


def test_a_stop_string_within_an_empty_block_stops_nothing(toys, monkeypatch):
    script(monkeypatch, lambda _: "<think>\n\n</think>\n\n4\nmore")
    assert load(toys("llama")).generate(["2+2?"], stop="\n", max_new_tokens=60) == ["4"]


def test_reasoning_goes_back_to_the_template_as_reasoning(toys, tmp_path, monkeypatch):
    toy = write_reasoner(toys("llama"), tmp_path / "toy", "channel")
    seen = script(monkeypatch, lambda _: CHANNEL.format("3+1\n"))
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    cli("chat", toy, "--max-new-tokens", 60)
    chat, turns = load(toy).chat, [{"role": "user", "content": text} for text in "ab"]
    apart = chat.encode([turns[0], {"role": "assistant", "content": "4", "reasoning_content": "3+1"}, turns[1]])
    assert seen[1] == chat.vocabulary.decode(apart) and chat.vocabulary.ids["<channel|>"] in apart
    assert chat.encode([turns[0], {"role": "assistant", "content": CHANNEL.format("3+1\n")}, turns[1]]) == apart


def test_a_tuned_sdar_does_not_begin_with_an_empty_block(tmp_path):
    model = load("sdar")
    (example,) = model.objective.read(
        model,
        [write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])],
        lora_kit.commands.DataSettings(),
    )
    ids = example.ids[example.answer].tolist()
    assert "</think>" in model.chat.vocabulary.decode(ids) and model.chat.answer_text(ids) == "b"


@pytest.mark.parametrize(
    ("start", "said", "is_right"),
    [
        ("Let me think.\n<think>", "maybe 7", False),
        ("<think>Let me see.", " maybe 7", False),
        ("<think>Let me see.", "</think> 7", True),
        ("<think>a</think> So", " 7", True),
        ("Sure.", " <think>maybe 7</think> No idea", False),
        ("So", "<think>a</think><think>maybe 7</think> No idea", False),
    ],
)
def test_reasoning_is_not_scored_wherever_it_begins(start, said, is_right, toys, monkeypatch):
    script(monkeypatch, lambda _: said)
    prompt = [{"role": "user", "content": "Use <think>."}, {"role": "assistant", "content": start}]
    found = lora_kit.evaluate(toys("llama"), [{"prompt": prompt, "solution": 7}], reward="number", max_new_tokens=60)
    assert found["reward"] == is_right


def test_a_pattern_that_names_the_tag_finds_an_empty_block(toys, monkeypatch):
    script(monkeypatch, lambda _: "<think></think>a")
    rows = [{"prompt": "q", "completion": "<think></think>a"}]
    assert lora_kit.evaluate(toys("llama"), rows, extract="</think>(.*)", max_new_tokens=40)["exact_match"] == 1
