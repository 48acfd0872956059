"""Says, before a run starts, that it trains a causal model, or converts one in far too few tokens."""

from collections.abc import Mapping
from typing import Any

from lora_kit.commands import log
from lora_kit.objectives import Example
from lora_kit.plugin import Backbone, installed_backbones
from lora_kit.training import Monitor


class ConversionAdvice(Monitor):
    def fit(self, recorded: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, float]]:
        kind = self.model.source.config.get("model_type")
        offered = (each.backbone for each in installed_backbones() if kind in each.backbone.converts)
        conversions = sorted(offered, key=lambda each: each.least_tokens)
        if self.objective.stacks_adapter:  # the model stays what it is
            return {}, {}
        if self.model.backbone.converts:
            self._warn_if_far_too_short(next(iter(conversions), self.model.backbone))
        elif self.model.pattern == "causal":
            choices = " or ".join(f"--backbone {each.name}" for each in conversions)
            advice = f"For a diffusion model, give {choices}." if choices else f"No installed backbone converts {kind}."
            log.info(f"This trains a causal model. {advice}")
        return {}, {}

    def _warn_if_far_too_short(self, quickest: Backbone) -> None:
        backbone, count = self.model.backbone, len(self.examples)
        is_converted = backbone.name in (info.training.get("backbone") for info in self.model.adapter_info.values())
        if is_converted or not isinstance(self.examples[0], Example):
            return
        sample = [self.examples[index].answer.sum() for index in range(0, count, max(1, count // 200))]
        if (tokens := round(self.total_examples * sum(sample) / len(sample))) < backbone.least_tokens:
            advice = f", or give --backbone {quickest.name}" if quickest.least_tokens < backbone.least_tokens else ""
            loss = "save few passes" if backbone.pattern == "causal" else "answer far worse than a tuned causal model"
            log.warning(
                f"This conversion reads about {tokens:,} answer tokens, so on any but the simplest task expect it to "
                f"{loss}. Raise --steps or --epochs to read at least {backbone.least_tokens:,}{advice}."
            )
