"""Drafters for toy models."""

import numpy as np

from lora_kit.model.stacked import add_fresh, stacked_layout
from lora_kit.parts import parts_of
from lora_kit.settings import Plan
from lora_kit_speculative.planner import Planner
from support import randomize

EAGER = {"draft_cost": 0.002}  # so that even poor drafts fill a large tree


def add_drafter(model, name="drafter", seed=1, **plan):
    """With random values."""
    parts = parts_of(model)
    add_fresh(parts, name, stacked_layout(Plan(**{"rank": 4} | plan), parts.network.targets), seed)
    randomize(model, name, seed)
    return name


def guess_from(monkeypatch, texts):
    """Makes every planner guess the next token of these texts, most of the time, at any rank among wrong ones."""
    rng, advance, start = np.random.default_rng(0), Planner.advance, Planner.__init__

    def begin(self, prompt, *arguments):
        start(self, prompt, *arguments)
        self.ahead = next(text[len(prompt) :] for text in texts if text[: len(prompt)] == prompt)

    def go_on(self, tokens, drafted):
        advance(self, tokens, drafted)
        self.ahead = self.ahead[len(tokens) :]

    def guess(self, node):
        right = self.ahead[node.depth : node.depth + 1] * (rng.random() < 0.85)
        return dict(zip(rng.permutation([*right, *rng.integers(5, 300, 1)]).tolist(), (0.6, 0.3), strict=False))

    for name, value in {"__init__": begin, "advance": go_on, "_guess": guess}.items():
        monkeypatch.setattr(Planner, name, value)
