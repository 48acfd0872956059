"""The phrases that a drafter keeps from the answers that it learnt on."""

import json
from unittest import mock

import pytest

from lora_kit import LoraKitError, Prompts, answer_all
from lora_kit.commands import ReadSettings
from lora_kit_speculative import train_drafter
from lora_kit_speculative.decoder import SpeculativeDecoder
from lora_kit_speculative.phrases import START, count_phrases, read_phrases
from lora_kit_speculative.planner import Costs, Planner
from support import ROOT, copy, load, toy_data


def test_a_longer_phrase_outweighs_its_ending_as_far_as_it_was_seen():
    phrases = count_phrases([[1, 2, 3]] * 6 + [[4, 2, 5]] * 6)
    assert phrases.guesses((9, 2)) == {3: 6 / 16, 5: 6 / 16}
    assert phrases.guesses((9, 1, 2)) == pytest.approx({3: (6 + 2 * 6 / 16) / 8, 5: 2 * 6 / 16 / 8}, abs=1e-3)
    assert phrases.guesses(START).keys() == {1, 4} and phrases.guesses((9,)) == {}


def test_words_that_only_one_or_two_answers_have_are_not_kept():
    kept = json.loads(count_phrases([[1, 2]] * 3 + [[1, 70, 71] * 9] * 2).text())["phrases"]
    assert {int(token) for phrase, guesses in kept for token in (*phrase, *guesses)} == {-1, 1, 2}


def test_phrases_and_the_text_draft_one_after_the_other():
    phrases = count_phrases([[1, 2, 3, 100 + n] for n in range(30)])
    planner = Planner([7, 3, 8, 9, 6], True, 0, (), phrases)
    assert [node.token for node in planner.plan(6, 9, Costs(1 / 96, 1, 5)).walk()] == [6, 1, 2, 3, 8, 9]
    planner.advance([1, 2], [])
    assert list(planner.plan(2, 9, Costs(1 / 96, 1, 5)).children) == [3]


def test_they_save_passes_and_a_drafter_works_without_them(toys, tmp_path, caplog):
    model, data = load(toys("llama")), toy_data(tmp_path / "rows.jsonl", 1)
    data.write_text(data.read_text() * 9)
    untrained = {"steps": 4, "batch_size": 2, "lr": 1e-30, "max_new_tokens": 12}
    run = train_drafter(model, data, folder := tmp_path / "run", **untrained)
    prompt = next(iter(Prompts(model, data, ReadSettings()))).ids

    def answer(**options):
        return next(iter(answer_all(model, [(0, prompt)], model.decoding(max_new_tokens=12, **options))))

    plain, drafted = answer(), answer(drafter=folder)
    assert drafted.ids == plain.ids and drafted.passes <= 3 and run.tokens_per_pass >= 4
    assert "phrases.json" not in caplog.text and list(model.adapter_info)[1:] == [model.stack_adapter(folder)]
    assert answer(drafter=folder, draft_lookup=False).passes > 6
    with mock.patch.object(SpeculativeDecoder, "_noisy", side_effect=AssertionError):
        alone = answer(drafter=folder, draft_noise=False, draft_cost=0.001)
        assert alone.ids == plain.ids and alone.passes <= 3
        with pytest.raises(AssertionError):
            answer(drafter=folder, draft_cost=0.001)
    with pytest.raises(LoraKitError, match="no drafts"):
        answer(drafter=folder, draft_noise=False, draft_lookup=False)
    (folder / "phrases.json").write_text("{")
    assert answer(drafter=folder).passes == drafted.passes and (folder / "round-1/best/phrases.json").exists()
    (folder / "round-1/phrases.json").write_text("{")
    train_drafter(model, data, folder, overwrite=True, **untrained)
    assert answer(drafter=folder).passes == drafted.passes
    (folder / "phrases.json").unlink()
    model.remove_adapter(model.stack_adapter(folder))
    assert answer(drafter=folder).ids == plain.ids and "has no phrases.json" in caplog.text


@pytest.mark.parametrize(
    "text", ["{", '{"format_version": 2, "phrases": []}', '{"format_version": 1, "phrases": [[[1], {"-2": 0.5}]]}']
)
def test_a_damaged_file_is_refused(text, toys, tmp_path):
    folder = copy(ROOT / "tests/speculative/drafter-v1", tmp_path / "drafter")
    (folder / "phrases.json").write_text(text)
    with pytest.raises(LoraKitError, match=r"phrases\.json is damaged"):
        load(toys("llama"), allow_different_base=True).decoding(drafter=folder)


def test_stored_phrases_of_version_1_are_read_within_the_vocabulary():
    sample = ROOT / "tests/speculative/phrases-v1.json"
    assert read_phrases(sample, 320).guesses(START) == {1: 0.3, 300: 0.3}
    assert read_phrases(sample, 300).guesses(START) == {1: 0.3}
