"""Adds an adapter and trains it with a loss of our own: cross-entropy on whole answers, plus a pull towards the base.

python examples/custom_objective.py MODEL DATA OUTPUT
"""

import sys
from collections.abc import Mapping

import torch
import torch.nn.functional as F

import lora_kit
from lora_kit.objectives import Mean, Objective, Step, masked


class StayClose(Objective):
    def __init__(self, strength: float) -> None:
        self.strength = strength

    def options(self) -> dict[str, float]:
        return {"strength": self.strength}

    def run(self, model: lora_kit.Model, step: Step) -> Mapping[str, Mean]:
        items = [masked(model, example, example.answer, weights=1.0) for example in step.examples]
        tokens = sum(len(item.targets) for item in items)  # of the whole step, so that passes change nothing
        loss = Mean()
        for indices in step.passes([len(item) for item in items]):
            segments = [items[index].segment for index in indices]
            with torch.no_grad(), model.using_adapter(None):
                anchor = model.states(segments)  # [rows, width]
            states = model.states(segments)
            targets = [token for index in indices for token in items[index].targets]
            distance = 1 - F.cosine_similarity(states, anchor)
            total = (model.cross_entropy(states, targets) + self.strength * distance).sum()
            step.backward(total / tokens)
            loss = loss.plus(total, len(targets))
        return {"loss": loss}


if __name__ == "__main__":
    source, data, output = sys.argv[1:]
    model = lora_kit.load(source)
    model.add_adapter(select=[{"targets": "attention", "rank": 8}, {"targets": "up,down", "layers": [1], "rank": 4}])
    run = lora_kit.train(model, data, output, objective=StayClose(strength=0.5), steps=20, lr=5e-3)
    print(f"Loss {run.metrics[0]['loss']:.3f} -> {run.metrics[-1]['loss']:.3f}")
