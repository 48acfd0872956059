"""Block diffusion that can also teach editing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lora_kit import LoraKitError, Model
from lora_kit.commands import log
from lora_kit.objectives import Scored, Step, Supervised, masked
from lora_kit_llada2.options import CorruptionSettings
from lora_kit_llada2.versions import routes_by_block


class WithCorruption(Supervised):
    """With `corruption`, some unmasked answer tokens are made wrong, and all of them are scored with weight 1: a model
    that edits must also learn to keep what is right.
    """

    def __init__(self, settings: CorruptionSettings) -> None:
        super().__init__(settings)
        self._settings, self._share = settings, settings.corruption
        self._decoder = "editing"  # that corruption teaches

    def describe(self, model: Model) -> str:
        usual = Supervised().describe(model)
        return f"{usual}, with {self._share:.1%} of the unmasked tokens corrupted" if self._share else usual

    def describe_metrics(self, model: Model) -> str:
        return "" if self._share else Supervised(self._settings).describe_metrics(model)

    def decoding(self, examples: Sequence[Any]) -> dict[str, Any]:
        return super().decoding(examples) | ({"decoder": self._decoder} if self._share else {})

    def training_input(self, model: Model, step: Step, index: int) -> Scored:
        if not self._share:
            return super().training_input(model, step, index)
        example, (mask, level) = step.examples[index], self.draw(step, index)
        (rng,) = step.rng(index).spawn(1)  # the mask was drawn from the first stream
        wrong = np.flatnonzero(example.answer & ~mask & (rng.random(len(example)) < self._share))
        # A decoder's own mistakes are mostly plausible tokens in the wrong place, so half come from the same answer.
        misplaced = rng.choice(example.ids[example.answer], len(wrong))
        unrelated = rng.choice(np.flatnonzero(model.allowed_tokens.numpy()), len(wrong))
        noisy = np.where(mask, model.mask_id or 0, example.ids)
        noisy[wrong] = np.where(rng.random(len(wrong)) < 0.5, misplaced, unrelated)
        weights = np.ones(len(example))
        weights[mask] = self.noised(model, example, mask, level).weights
        return masked(model, example, example.answer, weights[example.answer], noisy)

    def check(self, model: Model) -> dict[str, Any]:
        if self._share and model.pattern != "block-causal":
            raise LoraKitError(
                "--corruption teaches the editing decoder, which works in blocks. Omit --full-attention."
            )
        if routes_by_block(model.source.config) and model.pattern == "block-causal":
            self._decoder = "levenshtein"
            advice = "" if self._share else " --corruption 0.1 trains replacing, but not deleting or inserting."
            log.info(f"This model deletes and inserts tokens as it decodes, which this loss may erode.{advice}")
        elif not self._share and model.pattern == "block-causal" and model.decoding().decoder == "editing":
            log.info("This model decodes by editing, which masked training may erode. --corruption 0.1 trains it too.")
        return super().check(model)
