"""Traffic for an engine, and a check of each of its passes against the path that training takes."""

import copy
import itertools

import numpy as np
import torch

from lora_kit import Engine
from lora_kit.decoding.passes import Passes
from support import close, randomize

PLANS = {"a": {"rank": 2}, "b": {"rank": 4, "targets": "attention"}, "c": {"rank": 3, "alpha": 5}}


def check_passes(monkeypatch):
    """Compares the logits of every pass of every engine with the ordinary path's. A list of each pass's adapters."""
    lean_states, passes = Passes.states, []

    def states(self, model, shares, segments, cache):
        twin, left, wanted = copy.copy(cache), list(segments), []
        if cache:
            twin._layers = {layer: tuple(map(torch.clone, stored)) for layer, stored in cache._layers.items()}
        found = lean_states(self, model, shares, segments, cache)
        for share in shares:
            count = list(itertools.accumulate(len(each.ids) for each in left)).index(share.tokens) + 1
            with model.using_adapter(share.adapter), torch.enable_grad() if not cache else torch.no_grad():
                wanted.append(model.states(left[:count], twin).detach())
            left = left[count:]
        ours, theirs = model.head(found), model.head(torch.cat(wanted))
        close(ours, theirs, 1e-4 if model.dtype == torch.float32 else 0.03 * float(theirs.abs().max()))
        passes.append([share.adapter for share in shares])
        return found

    monkeypatch.setattr(Passes, "states", states)
    return passes


def traffic(engine, adapters, count=10, **options):
    """Requests of many lengths that come and go."""
    rng, made = np.random.default_rng(0), []
    for at in range(count):
        prompt, adapter = rng.integers(5, 300, rng.integers(3, 40)), adapters[at % len(adapters)]
        own = {"steps": 8} if engine.model.backbone.is_diffusion else {}
        made.append(engine.add(prompt, adapter=adapter, max_new_tokens=8, end_penalty=99, **own | options))
        for _ in range(rng.choice([2, 9])):
            engine.step()
    list(engine.run())
    assert not any(each.error for each in made)


def with_adapters(model, **plans):
    for seed, (name, plan) in enumerate(plans.items()):
        model.add_adapter(name, seed=seed, **plan)
        randomize(model, seed=seed)
    return model


def alone(model, prompt, **options):
    engine = Engine(model)
    made = engine.add(prompt, **options)
    list(engine.run())
    return made


def counted(model):
    """The list of the tokens in each pass from now on."""
    states, tokens = model.states, []
    model.states = lambda segments, cache=None: tokens.append(sum(map(len, segments))) or states(segments, cache)
    return tokens
