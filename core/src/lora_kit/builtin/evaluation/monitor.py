"""What an evaluation generates: the exact match of --best, and the answers of --show-answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from lora_kit.builtin.prompts import Prompts
from lora_kit.builtin.scores.matching import Matcher, warn_of_long_references
from lora_kit.commands import LoraKitError, log, quiet
from lora_kit.model import Model, Prompt
from lora_kit.training import Monitor


class Answering(Monitor):
    """It decodes greedily, and otherwise as `generate` will with the trained adapter."""

    options = ("best", "extract", "show_answers")

    def __post_init__(self) -> None:
        model, sources = self.model, self.sources
        self._shown, self._is_matched = self.settings.show_answers, self.settings.best == "exact-match"
        self.evaluates = bool(self._shown or self._is_matched)
        if not self.evaluates:
            return
        if not (asked := sources["eval_data"] if self._is_matched else sources["eval_data"] or sources["data"]):
            raise LoraKitError(
                "--best exact-match and --show-answers need held-out rows, not tokenised examples. "
                "Give --eval-data or --eval-split."
            )
        self._matcher, limit = Matcher(self.settings.extract), None if self._is_matched else self._shown
        system, continues = self.objective.options().get("system"), isinstance(self.examples[0], Prompt)
        with quiet():  # its notices have been given
            self._prompts = Prompts(
                model, asked, self.reading, limit, system=system, check=self._check, continues=continues
            )
        if self._is_matched:
            warn_of_long_references(model, self._prompts, model.decoding(**self.decoding))

    def _check(self, prompt: Prompt) -> None:
        if self._is_matched and not prompt.references:
            raise LoraKitError(
                f"--best exact-match needs an answer in each held-out row, and {prompt.where} ends in none. "
                "Preference pairs and plain text have none. Add one, or leave out --best."
            )
        if self._is_matched:
            self._matcher.references(self.model, prompt)

    def evaluate(self, model: Model) -> dict[str, Any]:
        right, shown = 0, list[dict[str, Any]]()
        with model.using_adapter(model.active_adapter, dropout=False):
            for prompt, answer in self._prompts.answers(model, model.decoding(temperature=0, samples=1)):
                right += self._is_matched and self._matcher.is_right(model, prompt, answer)
                if len(shown) < self._shown:
                    asked, reference = prompt.messages[-1]["content"], next(iter(prompt.references), None)
                    shown.append({"prompt": asked, "answer": answer.text, "reference": reference})
        _show(shown)
        found = {"exact_match": right / len(self._prompts)} if self._is_matched else {}
        return found | ({"answers": shown} if shown else {})


def _show(answers: Sequence[Mapping[str, Any]]) -> None:
    for each in answers:
        differs = each["reference"] not in (None, each["answer"])
        wanted = f", where the data has {_brief(each['reference'])}" if differs else ""
        log.info(f"  {_brief(each['prompt'])} -> {_brief(each['answer'])}{wanted}")


def _brief(text: str) -> str:
    return repr(text[:200]) + "..." * (len(text) > 200)
