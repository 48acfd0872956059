"""What an evaluation generates: the exact match of --best, and the answers of --show-answers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from lora_kit.common import LoraKitError, log
from lora_kit.common.logs import quiet
from lora_kit.model import Model
from lora_kit.model.prompts import Prompt, Prompts
from lora_kit.scores.matching import Matcher, warn_of_long_references
from lora_kit.settings import ReadSettings, TrainSettings


class Answering:
    """It decodes greedily, and otherwise as `generate` will with the trained adapter."""

    def __init__(
        self,
        model: Model,
        sources: Mapping[str, Sequence[str]],
        reading: ReadSettings,
        settings: TrainSettings,
        decoding: Mapping[str, Any],
        system: str | None,
        continues: bool,
    ) -> None:
        self._shown, self._is_matched = settings.show_answers, settings.best == "exact-match"
        asked = sources["eval_data"] if self._is_matched else sources["eval_data"] or sources["data"]
        if not asked:
            raise LoraKitError(
                "--best exact-match and --show-answers need held-out rows, not tokenised examples. "
                "Give --eval-data or --eval-split."
            )
        self._matcher = Matcher(settings.extract)
        check = functools.partial(self._check, model)
        with quiet():  # its notices have been given
            limit = None if self._is_matched else self._shown
            self._prompts = Prompts(model, asked, reading, limit, system=system, check=check, continues=continues)
        if self._is_matched:
            warn_of_long_references(model, self._prompts, model.decoding(**decoding))

    def _check(self, model: Model, prompt: Prompt) -> None:
        if self._is_matched and not prompt.references:
            raise LoraKitError(
                f"--best exact-match needs an answer in each held-out row, and {prompt.where} ends in none. "
                "Preference pairs and plain text have none. Add one, or leave out --best."
            )
        if self._is_matched:
            self._matcher.references(model, prompt)

    def measure(self, model: Model) -> dict[str, Any]:
        right, shown = 0, list[dict[str, Any]]()
        with model.using_adapter(model.active_adapter, dropout=False):
            for prompt, answer in self._prompts.answers(model, model.decoding(temperature=0, samples=1)):
                right += self._is_matched and self._matcher.is_right(model, prompt, answer)
                if len(shown) < self._shown:
                    asked, reference = prompt.messages[-1]["content"], next(iter(prompt.references), None)
                    shown.append({"prompt": asked, "answer": answer.text, "reference": reference})
        return ({"exact_match": right / len(self._prompts)} if self._is_matched else {}) | (
            {"answers": shown} if shown else {}
        )


def show(answers: Sequence[Mapping[str, Any]]) -> None:
    for each in answers:
        wanted = (
            f", where the data has {_brief(each['reference'])}"
            if each["reference"] not in (None, each["answer"])
            else ""
        )
        log.info(f"  {_brief(each['prompt'])} -> {_brief(each['answer'])}{wanted}")


def _brief(text: str) -> str:
    return repr(text[:200]) + "..." * (len(text) > 200)
