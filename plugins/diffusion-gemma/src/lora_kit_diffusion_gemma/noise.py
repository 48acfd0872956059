"""The noise of training and decoding alike."""

import numpy as np
from numpy.typing import NDArray

from lora_kit.decoding import DecodingModel


def random_tokens(model: DecodingModel, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    return rng.choice(np.flatnonzero(model.allowed_tokens.numpy()), count)
