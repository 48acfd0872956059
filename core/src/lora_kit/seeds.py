"""Random numbers that do not depend on the order in which they are asked for."""

import torch
import xxhash


def named_generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()))
