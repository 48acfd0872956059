"""One loop for every objective, and the folder that it keeps. These names are all public, as those of `lora_kit`."""

from lora_kit.training.callbacks import Callback, Monitor
from lora_kit.training.entry import train
from lora_kit.training.rounds import Round, Rounds
from lora_kit.training.run import TrainResult

__all__ = ["train", "TrainResult", "Callback", "Monitor", "Rounds", "Round"]
