"""Our models against the outputs of the code that was published with the real checkpoints."""

import pytest

from lora_kit.objectives import Supervised
from support import (
    FAMILIES,
    MORE_FAMILIES,
    assert_reference_loss,
    assert_reference_states,
    close,
    expected,
    load,
    load_adapted,
    reference_batch,
    training_step,
)

pytestmark = pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])


def sequences(family):
    return [expected(family)[f"ids.{n}"].tolist() for n in range(3)]


def test_hidden_states_and_logits(family):
    assert_reference_states(load(family), family)


def test_full_attention(family):
    kind = "full_attention_hidden" if "full_attention_hidden.0" in expected(family) else "hidden"
    for n, actual in enumerate(load(family, full_attention=True).hidden(sequences(family))):
        close(actual, expected(family)[f"{kind}.{n}"])


def test_adapter_logits(family):
    assert_reference_states(load_adapted(family), family, ["logits"], "adapter_")


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("budget", [1, 4096])
def test_loss_and_gradients(family, checkpointing, budget):
    model, values = load_adapted(family), expected(family)
    if checkpointing:
        model.enable_checkpointing()
    examples, masks = reference_batch(family)

    class FixedNoise(Supervised):
        def draw(self, step, index):
            return masks[index], float(values[f"sft.t.{index}"])

    assert_reference_loss(model, family, FixedNoise().run(model, training_step(model, examples, budget))["loss"])


def test_generation(family):
    prompt, output = (expected(family)[f"generate.{part}"].tolist() for part in ("prompt", "output"))
    model, options = load(family), {"max_new_tokens": len(output), "steps": len(output)}
    assert model.generate_ids([prompt], **options) == [output]
    assert model.generate_ids([[7, 8, 9], prompt, list(range(50))], **options)[1] == output
