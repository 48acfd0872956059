"""Our models against the outputs of the code that was published with the real checkpoints."""

import numpy as np
import pytest

from lora_kit.objectives import Example, Supervised
from support import FAMILIES, NEWER, close, expected, gradients, load, load_adapted, training_step

pytestmark = pytest.mark.parametrize("family", [*FAMILIES, *NEWER])


def sequences(family):
    return [expected(family)[f"ids.{n}"].tolist() for n in range(3)]


@pytest.mark.parametrize("packed", [True, False])
def test_hidden_states_and_logits(family, packed):
    model, ids = load(family), sequences(family)
    for kind in ("hidden", "logits"):
        run = getattr(model, kind)
        for n, actual in enumerate(run(ids) if packed else [run([one])[0] for one in ids]):
            close(actual, expected(family)[f"{kind}.{n}"])


def test_full_attention(family):
    kind = "full_attention_hidden" if "full_attention_hidden.0" in expected(family) else "hidden"
    for n, actual in enumerate(load(family, full_attention=True).hidden(sequences(family))):
        close(actual, expected(family)[f"{kind}.{n}"])


def test_adapter_logits(family):
    for n, actual in enumerate(load_adapted(family).logits(sequences(family))):
        close(actual, expected(family)[f"adapter_logits.{n}"])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("budget", [1, 4096])
def test_loss_and_gradients(family, checkpointing, budget):
    model, values = load_adapted(family), expected(family)
    if checkpointing:
        model.enable_checkpointing()
    ids = [values[f"sft.ids.{n}"].numpy() for n in range(2)]
    examples = [Example(ids[n], np.arange(len(ids[n])) >= int(values[f"sft.answer_start.{n}"])) for n in range(2)]

    class FixedNoise(Supervised):
        def draw(self, step, index):
            return values[f"sft.masked.{index}"].numpy(), float(values[f"sft.t.{index}"])

    step = training_step(model, examples, budget)
    loss = FixedNoise().run(model, step)["loss"]
    close(loss.total / loss.count, values["sft.loss"])
    prefix = "sft.grad.base_model.model."
    close(
        gradients(model), {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    )


def test_generation(family):
    prompt, output = (expected(family)[f"generate.{part}"].tolist() for part in ("prompt", "output"))
    model, options = load(family), {"max_new_tokens": len(output), "steps": len(output)}
    assert model.generate_ids([prompt], **options) == [output]
    assert model.generate_ids([[7, 8, 9], prompt, list(range(50))], **options)[1] == output
