"""LLaDA2.2's decoder, which also deletes and inserts tokens within the current block."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.decoding import DecodingModel, Request, TokenSampler
from lora_kit.layers import to_device
from lora_kit_llada2.editing import EditingDecoder
from lora_kit_llada2.versions import edit_tokens, routes_by_block

_STEPS = 32  # in which a block's first masks are filled
_MOST_PASSES = 1000  # of a block
_ESCAPES = 5  # tries at leaving a loop


class Prediction(NamedTuple):
    """Each is [rows]: a mask's token is drawn, and any other position's is the most probable."""

    tokens: Any
    probability: Any


class LevenshteinDecoder(EditingDecoder):
    """A position can also be predicted as DELETE, or as INSERT, which puts a new mask before it.

    Both move the tokens after them. So among given tokens, or under a constraint, it only replaces, as its parent does.
    """

    supported_options = ("block_length", "threshold", "steps")

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        self.moves_tokens = request.canvas is None and not request.constraint
        if request.settings.steps and not self.moves_tokens:
            problem = "--steps does not apply to this decoder in a gap or under a constraint. Leave it out."
            raise LoraKitError(problem, code="unsupported_parameter", option="steps")
        self._edits = edit_tokens(model.source.config)
        barred, greedy = request.barred.difference(self._edits), request.settings.replace(temperature=0.0)
        self._drawn, self._best = (
            TokenSampler(model, own, request.rng, True, barred) for own in (request.settings, greedy)
        )
        self._logits = torch.empty(0)  # of this pass, [rows, vocabulary]
        self._passes = 0  # over this block, as are these:
        self._is_original = np.empty(0, np.bool_)  # [rows]: the masks that it began with
        self._seen: set[bytes] = set()  # what its passes wrote

    @classmethod
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        if not routes_by_block(model.source.config):
            problem = f"--decoder levenshtein is LLaDA2.2's, and {model.source.name} is an earlier model. Try editing."
            raise LoraKitError(problem, option="decoder")
        for key, token in edit_tokens(model.source.config)._asdict().items():
            if token >= len(model.allowed_tokens) or not model.allowed_tokens[token] or token in model.stop_ids:
                raise LoraKitError(
                    f"The tokenizer of {model.source.name} has no token {token} that can stand for an edit. Give the "
                    f"right {key} with --model-config, or take --decoder editing.",
                    option="decoder",
                )

    def choose(self, logits: Tensor) -> Any:
        if not self.moves_tokens:
            return super().choose(logits)
        self._logits, best = logits, self._best(logits)
        drawn = self._drawn(logits) if self._settings.temperature else best
        is_mask = to_device(self.ids[self.predicted] == self.model.mask_id, logits.device)
        return Prediction(drawn.tokens.where(is_mask, best.tokens), drawn.probability.where(is_mask, best.probability))

    def fill(self, choice: Any) -> bool:
        if not self.moves_tokens:
            return super().fill(choice)
        positions = self.predicted
        old = self.ids[positions]  # [rows]
        if not self._passes:
            self._is_original = np.ones(len(old), np.bool_)
        is_mask = old == self.model.mask_id
        self._post_steps += not self._is_original.any()
        is_final = self._post_steps >= self._settings.max_post_steps or self._passes + 1 == _MOST_PASSES
        replaced = ~is_mask & (choice.probability > self._settings.editing_threshold)
        written = np.where(replaced | (is_mask if is_final else self._to_fill(is_mask, choice)), choice.tokens, old)
        if is_final:
            for row in np.flatnonzero(np.isin(written, self._edits)):
                written[row] = self._again(row, self._edits, is_mask[row])
        else:
            self._leave_loop(written, old)
        self.ids[positions] = new = self._edited(written, old)
        self._passes, self._logits = self._passes + 1, torch.empty(0)
        if not is_final and (is_mask.any() or (new != old).any()):
            return False
        self._passes, self._seen = 0, set()
        return self.close_block()

    def _to_fill(self, is_mask: NDArray[np.bool_], choice: Prediction) -> NDArray[np.bool_]:
        """[rows]: the masks above the threshold, and then the surest, up to this pass's share and every new mask."""
        steps = self._settings.steps or _STEPS
        if self._passes >= steps:
            return is_mask
        share, extra = divmod(len(is_mask), steps)
        quota = share + (self._passes < extra) + int((is_mask & ~self._is_original).sum())
        chosen = choice.probability > (self._settings.threshold or np.inf)
        chosen[np.argsort(np.where(is_mask, -choice.probability, 1), kind="stable")[:quota]] = True
        return chosen & is_mask

    def _leave_loop(self, written: NDArray[np.int64], old: NDArray[np.int64]) -> None:
        """If an earlier pass wrote the same, give one of the changed positions another token."""
        for _ in range(_ESCAPES):
            if written.tobytes() not in self._seen or not len(changed := np.flatnonzero(written != old)):
                break
            row = self.request.rng.choice(changed)
            written[row] = self._again(row, [written[row]], old[row] == self.model.mask_id)
        self._seen.add(written.tobytes())

    def _again(self, row: Any, barred: Collection[int], is_mask: bool) -> int:
        """Another token for this row. It is rarely needed, so it may wait for the device."""
        logits = self._logits[row : row + 1].clone()
        logits[0, list(barred)] = -torch.inf
        return int((self._drawn if is_mask else self._best)(logits).tokens)

    def _edited(self, written: NDArray[np.int64], old: NDArray[np.int64]) -> NDArray[np.int64]:
        """With DELETE and INSERT carried out, and cut or filled with new masks to the same length."""
        (delete, insert), new_mask, kept = self._edits, (self.model.mask_id, False), []
        for token, before, is_original in zip(written, old, self._is_original, strict=True):
            if token == insert:
                kept += [new_mask, (before, is_original)]
            elif token != delete:
                kept.append((token, is_original and token == before))
        tokens, originals = zip(*[*kept, *[new_mask] * len(old)][: len(old)], strict=True)
        self._is_original = np.array(originals)
        return np.array(tokens)
