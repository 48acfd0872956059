"""Runs commands on the stand-in device: python run_commands.py CASES.json. Prints each one's error and waits."""

import contextlib
import functools
import io
import json
import sys
import traceback
from pathlib import Path

import stand_in
import torch

import lora_kit
from lora_kit.cli.app import main
from lora_kit.layers import ConfigReader, LlamaModel, load_packed
from lora_kit.plugin import Backbone, hookimpl, packed, register

forbidden = set()


class OwnCausal:
    """A causal backbone on our layers, since transformers refuses a device that it does not know."""

    hidden_hook, mask_format = staticmethod(packed.hidden_hook), staticmethod(packed.mask_format)

    @hookimpl
    def backbones(self):
        return [Backbone(name="own-causal", pattern="causal")]

    @hookimpl
    def load(self, request):
        return load_packed(lambda: LlamaModel(ConfigReader(request.source, "own-causal").shape()), request)


def limit_waits(owner, name, most):
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments, **options):
        before, result = len(stand_in.waits), function(*arguments, **options)
        if len(stand_in.waits) - before > most:
            forbidden.update(f"{name}: {place}" for place in stand_in.waits[before:])
        return result

    setattr(owner, name, watched)


register(OwnCausal(), "own-causal")
for member in ("states", "cross_entropy", "token_logits"):
    limit_waits(lora_kit.Model, member, 0)
limit_waits(torch.Tensor, "backward", 0)
limit_waits(lora_kit.Engine, "step", 1)
with stand_in.install():
    for case, arguments in json.loads(Path(sys.argv[1]).read_text()).items():
        said, sys.stdin = io.StringIO(), io.StringIO("hello\n")
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            try:
                main(arguments)
            except SystemExit as stopped:
                error = stopped.code and said.getvalue()
            except Exception:
                error = traceback.format_exc()
        print(json.dumps([case, error, sorted(forbidden), len(stand_in.waits)]))
        forbidden.clear()
        stand_in.waits.clear()
