"""`check_backbone`: tests a backbone's toy model. Each check's docstring says what it requires."""

import contextlib
import copy
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor

from lora_kit.builtin.plugin_kit.random_model import init
from lora_kit.builtin.sharing.merge import merge
from lora_kit.commands import LoraKitError, quiet
from lora_kit.layers import Segment, dense_mask, open_blocks
from lora_kit.model import Engine, Model, load
from lora_kit.objectives import Example
from lora_kit.plugin import find_backbone
from lora_kit.training import train

_TOLERANCE = 1e-4  # of the largest value compared
_FIRST_TOKEN = 40  # past the special ones


def check_backbone(name: str) -> dict[str, str]:
    """Run every check, in float32 on the CPU. Return what each requires, or raise with each that failed."""
    package = find_backbone(name).package
    failures = []
    with tempfile.TemporaryDirectory() as scratch, quiet():
        toy = init(name, Path(scratch) / "toy", dtype="float32")
        for check, run in _CHECKS.items():
            try:
                run(_load(toy))
            except _CheckFailedError as broken:
                failures.append(f"{check}: {broken}")
            except Exception as error:  # a plugin may raise anything, and the other checks still tell something
                failures.append(f"{check}: raised {type(error).__name__}: {error}")
    if failures:
        heading = f"The {name} backbone fails {len(failures)} of {len(_CHECKS)} checks. Fix {package}:"
        raise LoraKitError("\n  ".join([heading, *failures]))
    return {check: str(run.__doc__) for check, run in _CHECKS.items()}


class _CheckFailedError(Exception):
    pass


@torch.no_grad()
def _attention(model: Model) -> None:
    """The declared attention pattern is the real one."""
    length = 2 * model.block_size + 3 if model.pattern == "block-causal" else 12
    plain = _segment(model, length)
    if model.pattern == "open-block":
        plain = open_blocks(plain.ids[:8], {5: plain.ids[8:]}, clean_rows=np.arange(8), open_rows=np.arange(5, 9))
    before = model.states([plain])  # [length, width]

    def moved(ids: Any, source: Any) -> Tensor:
        return (model.states([dataclasses.replace(plain, ids=ids, source=source)]) - before).abs().amax(
            1
        ) / before.abs().max()

    steps = np.eye(length, dtype=np.int64)
    effects = torch.stack([moved(plain.ids + step, plain.source) for step in steps], 1)  # [queries, keys]
    declared = dense_mask(plain.spans, length, length)
    for wrong, verb in ((~declared & (effects > 1e-5), "sees"), (declared & (effects < 1e-7), "does not see")):
        if wrong.any():
            query, key = wrong.nonzero()[0].tolist()
            raise _CheckFailedError(
                f"position {query} {verb} position {key}, which is not the pattern '{model.pattern}'. "
                "Declare the real one, or obey the mask."
            )
    if plain.source is not None and any(moved(plain.ids, plain.source + step).min() < 1e-7 for step in steps):
        raise _CheckFailedError("the decoder does not see all of the encoder's input.")


@torch.no_grad()
def _neighbours(model: Model) -> None:
    """Batch neighbours change nothing."""
    segments = [_segment(model, length) for length in (9, 17, 4)]
    alone = torch.cat([model.states([segment]) for segment in segments])
    _expect(model.states(segments), alone, "states change in a batch. Obey the mask, and use each token's position")


@torch.no_grad()
def _hidden(model: Model) -> None:
    """The hidden hook feeds the head."""
    segment = _segment(model, 12)
    output = model.module(**model.inputs([segment]))
    own = getattr(output, "logits", output).flatten(0, -2)
    _expect(model.head(model.states([segment])), own, "the head on hidden_hook's state misses the module's own logits")


def _targets(model: Model) -> None:
    """The default targets all match, and miss the head."""
    targets = find_backbone(model.backbone.name).ask("lora_config", module=model.module)
    config, names = copy.copy(targets and targets.config), {key.rpartition(".")[0] for key in model.module.state_dict()}
    for target in sorted(config.target_modules) if config and isinstance(config.target_modules, set | list) else ():
        config.target_modules = [target]
        if not any(check_target_module_exists(config, name) for name in names):
            raise _CheckFailedError(f"the target '{target}' matches no layer. Fix it in lora_config.")
    module: Any = model.module
    head = next(name for name, child in module.named_modules() if child is module.get_output_embeddings())
    _adapt(model)
    if f"{head}.lora_A.weight" in model.adapter_tensors():
        raise _CheckFailedError(f"lora_config's targets match {head}.")
    _logits(model).square().mean().backward()
    if idle := [key for key, parameter in model.adapter_parameters().items() if parameter.grad is None]:
        raise _CheckFailedError(f"{idle[0]} gets no gradient. Call the layer, in place of using its weight.")


def _checkpointing(model: Model) -> None:
    """Checkpointing stores less, and keeps the gradients."""
    _adapt(model)

    def measure() -> tuple[Tensor, int]:
        stored = []

        def store(tensor: Tensor) -> Tensor:
            stored.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(store, lambda tensor: tensor):
            loss = _logits(model).square().mean()
        parameters = list(model.adapter_parameters().values())
        with model.using_adapter(None):  # as preference tuning may have switched by now
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients]), sum(stored)

    plain, stored_before = measure()
    model.enable_checkpointing()
    recomputed, stored_after = measure()
    _expect(recomputed, plain, "gradients change. Pass the hook's `options` to torch.utils.checkpoint.checkpoint")
    if stored_after >= stored_before:
        raise _CheckFailedError("as many activations are stored as before. Recompute the blocks.")


def _training(model: Model) -> None:
    """A few steps lower the loss."""
    examples = [
        Example(np.r_[_segment(model, 3 + n).ids, [_FIRST_TOKEN] * 6], np.arange(9 + n) >= 3 + n) for n in range(8)
    ]
    run = train(model, examples, _scratch(model) / "run", eval_data=examples, steps=12, batch_size=8, lr=1e-2)
    before, after = run.metrics[0]["start_eval_loss"], run.metrics[-1]["eval_loss"]
    if not after < 0.95 * before:
        raise _CheckFailedError(f"the loss went from {before:.3f} to {after:.3f}. Check the backward pass.")


@torch.no_grad()
def _saving(model: Model) -> None:
    """Saving, loading and merging keep the outputs."""
    _adapt(model)
    wanted, adapter = _logits(model), _scratch(model) / "adapter"
    model.save_adapter(adapter)
    _expect(
        _logits(_load(adapter)), wanted, "logits change after saving and loading. Load every weight from the source"
    )
    merged = merge(adapter, _scratch(model) / "merged").output
    _expect(_logits(_load(merged)), wanted, "logits change after merging. Load every weight from the source, unchanged")


def _decoding(model: Model) -> None:
    """An answer is the same alone, among other adapters' answers, and with a cache that is exact."""
    _adapt(model)
    prompts = [_segment(model, length).ids for length in (40, 9, 3)]
    requests = [(prompt, adapter) for prompt in [*prompts, prompts[0]] for adapter in (model.active_adapter, None)]
    options: dict[str, Any] = {"max_new_tokens": 6, "end_penalty": 99}
    with contextlib.suppress(LoraKitError):  # a decoder that has no steps
        if model.mask_id is None:  # then it may go on rewriting, and on random weights each pass amplifies rounding
            model.decoding(steps=3)
            options["steps"] = 3

    def answers(batch_size: int, **more: Any) -> list[list[int]]:
        engine = Engine(model, batch_size=batch_size)
        made = [engine.add(prompt, adapter=adapter, **options, **more) for prompt, adapter in requests]
        for error in filter(None, (update.generation.error for update in engine.run())):
            raise error
        return [generation.ids for generation in made]

    wanted = answers(batch_size=1)
    if answers(batch_size=8) != wanted:
        raise _CheckFailedError("answers change in a batch. A decoder must take its random numbers from its request.")
    is_exact_by_option = model.supports_cache and model.pattern == "full" and model.decoding().decoder == "confidence"
    model.supports_cache = is_exact_by_option
    if answers(8, **{"cache": "dual", "cache_refresh": 1} if is_exact_by_option else {}) != wanted:
        raise _CheckFailedError("answers change with the cache. Use each token's position, and `PackedAttention`.")


_CHECKS: dict[str, Callable[[Model], None]] = {
    "attention": _attention,
    "neighbours": _neighbours,
    "hidden": _hidden,
    "targets": _targets,
    "checkpointing": _checkpointing,
    "training": _training,
    "saving": _saving,
    "decoding": _decoding,
}


def _load(folder: Path) -> Model:
    return load(folder, dtype="float32", device="cpu")


def _scratch(model: Model) -> Path:
    return Path(model.source.name).parent


def _segment(model: Model, length: int) -> Segment:
    ids, source = np.random.default_rng(length).integers(_FIRST_TOKEN, 250, (2, length))
    return model.segment(ids, source=source if model.chat.has_encoder else None)


def _logits(model: Model) -> Tensor:
    return model.head(model.states([_segment(model, 12), _segment(model, 7)]))


@torch.no_grad()
def _adapt(model: Model) -> None:
    """Add an adapter that has an effect."""
    model.add_adapter()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.adapter_parameters().values():
        parameter.add_(0.03 * torch.randn(parameter.shape, generator=generator))


def _expect(actual: Tensor, wanted: Tensor, problem: str) -> None:
    if actual.shape != wanted.shape or not (actual - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
        raise _CheckFailedError(f"{problem}.")
