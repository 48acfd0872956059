"""The plugin contract. A plugin is a module in the entry-point group `lora_kit` whose functions carry `@hookimpl`.

Core asks only the plugin that declared a backbone about that backbone, except as `decoders` says. A hook may leave out
arguments that it does not need, and may return None to get the default.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor, nn

    from lora_kit.plugin.methods import Method
    from lora_kit.plugin.records import (
        Backbone,
        Command,
        Loaded,
        LoadRequest,
        LoraTargets,
        MaskFormat,
        ParallelPlan,
        Translation,
    )
    from lora_kit.sources import Source

hookspec = pluggy.HookspecMarker("lora_kit")
hookimpl = pluggy.HookimplMarker("lora_kit")


@hookspec
def backbones() -> Sequence[Backbone] | None:
    """Declare the plugin's backbones. Called by every command, so import nothing heavy.

    Where several of them claim one `model_type`, the first is detected unless the source is another's Hub id.
    """


@hookspec(firstresult=True)
def load(backbone: Backbone, request: LoadRequest) -> Loaded | None:
    """Load the module and the tokenizer. Required. Raise `LoraKitError` for what cannot be honoured.

    Also called with the meta device, so that data and plans are checked before any weight is read.
    """


@hookspec(firstresult=True)
def lora_config(backbone: Backbone, module: nn.Module) -> LoraTargets | None:
    """Say which modules adapters target by default, and which role each plays. Called once after `load`.

    Default: every linear layer but the head, with no roles.
    """


@hookspec(firstresult=True)
def mask_format(backbone: Backbone, attention: str, module: nn.Module) -> MaskFormat | None:
    """Say how the module takes a batch, given the attention implementation that `load` reported.

    - `packed`: `batch`, a `lora_kit.layers.Batch`, with no padding.
    - `2d` (default): `input_ids` padded on the right, and `attention_mask` [batch, length], 1 at real tokens.
    - `4d`: `input_ids`, `position_ids` and an additive `attention_mask` [batch, 1, length, length].
    """


@hookspec(firstresult=True)
def hidden_hook(backbone: Backbone, module: nn.Module) -> Callable[..., Tensor] | None:
    """Return a function from the module's keyword inputs to the state that enters the head, computing no logits.

    The state is [batch, length, width], or [rows, width] at `batch.rows` for the packed format.
    Default: run the module and stop it at the head; if it never calls its head, use `output_hidden_states`.
    """


@hookspec(firstresult=True)
def checkpointing(backbone: Backbone, module: nn.Module, options: Mapping[str, Any]) -> bool | None:
    """Turn on activation checkpointing and return True. Called at most once.

    Pass `options` to `torch.utils.checkpoint.checkpoint`. They make it non-reentrant, and make a recomputation use the
    adapter that its forward pass used. Default: transformers' switch; failing that, each block is wrapped.
    """


@hookspec(firstresult=True)
def parallel_plan(backbone: Backbone, module: nn.Module) -> ParallelPlan | None:
    """Say how `--parallel tp` splits the module, which is on the meta device. Default: that mode is refused."""


@hookspec(firstresult=True)
def objective(backbone: Backbone) -> Method | None:
    """Name the supervised objective, which `train` optimises, `eval` reports and `dpo` takes its likelihood from.

    Also called to list options, so import nothing heavy. Default: next-token prediction for the causal and
    encoder-decoder patterns, and masked diffusion for the others.
    """


@hookspec(firstresult=True)
def decoders(backbone: Backbone, source: Source | None) -> Sequence[Method] | None:
    """Offer decoders for a checkpoint, besides the one that the pattern implies. Mark one as `default` to replace it.

    Also called with no `source` to list options, so import nothing heavy. A plugin that declares no backbone is asked
    about every backbone, and cannot set the default.
    """


@hookspec
def constraints() -> Sequence[Method] | None:
    """Offer constraints on what any decoder chooses. Each needs `options`, and the one of them that it is `chosen_by`.

    Also called to list options, so import nothing heavy.
    """


@hookspec(firstresult=True)
def sources(path: Path, config: Mapping[str, Any]) -> Source | None:
    """Present a model file as a config, a tokenizer and tensors in the Hub's names, or return None for other formats.

    Every plugin is asked when MODEL is a file. `config` is from --model-config, and overrules what the file says.
    """


@hookspec
def readers() -> Sequence[str | type] | None:
    """Read other data: name subclasses of `lora_kit.readers.FileFormat`, `RowStore`, `Layout` or `TemplateRunner`."""


@hookspec(firstresult=True)
def attachments(source: Source, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    """Let prompts hold inputs beside their text: return a `lora_kit.readers.Attachments`, or None for other models.

    Every plugin is asked when a `PackedModel` loads, also on the meta device. `options` is --processor-options.
    """


@hookspec
def kernels() -> Sequence[str | type] | None:
    """Compute faster: name a subclass of `lora_kit.layers.Kernels`. It takes the place of the built-in one."""


@hookspec(firstresult=True)
def translate(options: Mapping[str, Any], settled: Mapping[str, Any], known: Collection[str]) -> Translation | None:
    """Put other tools' options, from a config or a command line, into a command's `known` ones. Import nothing heavy.

    `settled` are those of ours that overrule them. Each plugin gets what the one before it returned, the built-in last.
    """


@hookspec
def monitors() -> Sequence[str | type] | None:
    """Watch every training run: name subclasses of `lora_kit.Monitor`, as `module:name`."""


@hookspec
def commands() -> Sequence[Command] | None:
    """Add commands to `lora-kit`. Called by every command, so import nothing heavy. See `lora_kit.commands`."""
