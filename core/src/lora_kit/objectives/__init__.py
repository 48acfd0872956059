"""What a run optimises. Subclass `Objective` to train with a loss of your own."""

from lora_kit.common import content_digest
from lora_kit.data.examples import Example
from lora_kit.model.scoring import Scored, masked, with_shared_prefix
from lora_kit.objectives.base import Mean, Objective, Step, StepError, held_out_metrics, read_pairs
from lora_kit.objectives.supervised import Supervised, likelihood_draw, next_tokens, token_losses

on_one_clean_copy = with_shared_prefix  # its name in 0.2.0

__all__ = [
    "Objective", "Step", "StepError", "Mean", "Supervised", "Example", "read_pairs", "content_digest",
    "Scored", "masked", "next_tokens", "likelihood_draw", "token_losses", "with_shared_prefix", "on_one_clean_copy",
    "held_out_metrics",
]  # fmt: skip
