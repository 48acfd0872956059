"""Fast-dLLM v2."""

import shutil

import numpy as np
import pytest

from lora_kit import LoraKitError
from lora_kit.commands import NoiseSettings
from lora_kit.model.loading import resolve
from lora_kit.settings import DataSettings, ModelSettings
from lora_kit_fast_dllm import FAST_DLLM
from lora_kit_fast_dllm.loss import NoiseByBlock
from support import (
    assert_reference_loss,
    assert_reference_states,
    base,
    copy,
    edit_json,
    example,
    expected,
    load,
    load_adapted,
    reference_batch,
    reference_generation,
    shared,
    training_step,
    write_rows,
)

TOY = "fast_dllm"
NOISE = NoiseSettings().with_defaults(FAST_DLLM.defaults)


def test_states_are_the_makers():
    assert_reference_states(load(TOY), TOY)
    assert_reference_states(load_adapted(TOY), TOY, ["logits"], "adapter_")


@pytest.mark.parametrize("budget", [1, 4096])
def test_loss_and_gradients(budget):
    model, (examples, masks) = load_adapted(TOY), reference_batch(TOY)

    class FixedNoise(NoiseByBlock):
        def noise_quantile(self, step, index):
            """A level of 0.999 or 0.001 for each token, which this seed's draw follows."""
            return 1.0 - masks[index]

    step = training_step(model, examples, budget, seed=1)
    assert_reference_loss(model, TOY, FixedNoise(NOISE).run(model, step)["loss"])


def test_each_block_has_its_own_level_and_each_token_is_scored_once():
    model, examples, drawn = load(TOY), [example(20, 620, seed) for seed in range(4)], []
    model.add_adapter()

    class Watched(NoiseByBlock):
        def noised(self, model, example, mask, level):
            drawn.append((mask, level))
            return super().noised(model, example, mask, level)

    assert type(model.objective) is NoiseByBlock
    Watched(NOISE).run(model, training_step(model, examples))
    for one, (mask, level), (other, _) in zip(examples, drawn[::2], drawn[1::2], strict=True):
        assert (mask ^ other == one.answer).all()
        by_block = level.reshape(20, 32)
        assert (by_block == by_block[:, :1]).all() and by_block.std() > 0.2
        assert np.corrcoef(by_block[1:, 0], mask.reshape(20, 32)[1:].mean(1))[0, 1] > 0.9


def test_masks_fill_the_last_block(tmp_path):
    model, rows = load(TOY), write_rows(tmp_path / "rows.jsonl", [{"prompt": "A |<MASK>|?", "completion": "Yes"}])
    (one,) = model.objective.read(model, [str(rows)], DataSettings())
    assert model.tokenizer.decode(one.ids[one.answer]) == "Yes<|im_end|>" and model.mask_id not in one.ids
    ids = model.objective.likelihood(model, one, np.random.default_rng(0)).segment.ids
    assert len(one) % 32 and len(ids) % 32 == 0 and (ids[-(-len(one) % 32) :] == model.mask_id).all()


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(("key", "threshold"), [("generate", 1), ("parallel", 0.5)])
def test_generation(key, threshold, cached):
    model = load(TOY)
    model.supports_cache = cached
    assert reference_generation(model, TOY, key, threshold=threshold).passes == expected(TOY)[f"{key}.passes"]


def test_the_real_config(tmp_path, caplog):
    folder = copy(base(TOY), tmp_path / "model")
    shutil.copyfile(shared("hub/Fast_dLLM_v2_7B/config.json"), folder / "config.json")
    model = resolve(folder, ModelSettings()).meta_model()
    assert sum(each.numel() for each in model.module.parameters()) == 7_615_616_512  # Qwen2.5-7B's
    assert (model.backbone.name, model.block_size) == ("fast-dllm", 32) and "does not read" not in caplog.text


def test_what_it_cannot_be_sure_of_is_refused(tmp_path):
    edit_json(copy(base(TOY), tmp_path / "model") / "config.json", bd_size=None)
    with pytest.raises(LoraKitError, match="needs bd_size"):
        load(tmp_path / "model")
    with pytest.raises(LoraKitError, match="a sub-block, so at most 32"):
        load(TOY).generate(["Hi"], block_length=33)
