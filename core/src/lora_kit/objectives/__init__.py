"""What a run optimises. Subclass `Objective` to train with a loss of your own."""

from lora_kit.data.examples import Example
from lora_kit.objectives.base import Mean, Objective, Step
from lora_kit.objectives.scoring import Scored, likelihood_draw, masked, next_tokens, token_losses
from lora_kit.objectives.supervised import Supervised

__all__ = [
    "Example",
    "Mean",
    "Objective",
    "Scored",
    "Step",
    "Supervised",
    "likelihood_draw",
    "masked",
    "next_tokens",
    "token_losses",
]
