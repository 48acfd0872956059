"""Teaches SmolVLM, as a block-diffusion model, to read handwritten digits.

    pip install scikit-learn
    python examples/digits.py runs/digits

The pictures are scikit-learn's copy of UCI's Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998).
"""

import sys
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import lora_kit

TRAINED, HELD_OUT = 900, 300
# One small tile, of 16 tokens. The default is 17 large ones, which a picture of 8 by 8 pixels has no use for.
PROCESSOR = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}}
RUN: dict[str, Any] = {"steps": 320, "batch_size": 8, "lr": 1e-3, "weighting": "none", "min_noise": 0.8, "max_noise": 1}


def digit_rows() -> list[dict[str, Any]]:
    """In a random order, dark on white."""
    digits = load_digits()
    pictures = [Image.fromarray((255 - each * 255 / 16).astype(np.uint8)) for each in digits.images]
    return [
        {"image": pictures[index], "prompt": "Which digit is this?", "completion": str(digits.target[index])}
        for index in np.random.default_rng(0).permutation(len(pictures))
    ]


def main(output: str) -> None:
    rows, name = digit_rows(), "HuggingFaceTB/SmolVLM-256M-Instruct"
    options = {"backbone": "block-diffusion", "processor_options": PROCESSOR, "resume": True, **RUN}
    model = lora_kit.train(name, rows[:TRAINED], output, **options).model
    held_out = rows[-HELD_OUT:]
    others = np.random.default_rng(1).permutation(HELD_OUT)
    shuffled = [row | {"image": held_out[other]["image"]} for row, other in zip(held_out, others, strict=True)]
    for title, some in (("their own pictures", held_out), ("shuffled pictures", shuffled)):
        right = lora_kit.evaluate(model, some, draws=1, max_new_tokens=8)["exact_match"]
        print(f"Of {HELD_OUT} held-out digits, with {title}: {right:.1%} right.")


if __name__ == "__main__":
    main(*sys.argv[1:])
