"""The two kinds of template that write a chat as text: the model's own, and our plain ones."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lora_kit.common import LoraKitError, suggest
from lora_kit.data.reading.formats import TemplateRunner, installed
from lora_kit.data.reading.rows import RowError

Messages = Sequence[dict[str, Any]]
Tools = list[dict[str, Any]] | None
Options = Mapping[str, Any] | None
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own
_OURS = ("messages", "tools", "add_generation_prompt")


def template_error(where: str, problem: str, advice: str = "Use --template plain") -> RowError:
    reason = f"the model's chat template {problem}."
    return RowError(f"{where}: {reason} {advice}.", code="chat_template", reason=reason)


class ModelTemplate:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._runner = tokenizer, [*installed(TemplateRunner), TemplateRunner][0]()
        self._variables = {"documents": None, **tokenizer.special_tokens_map, **options}
        for name in options:
            if name not in self.option_names:
                raise LoraKitError(
                    f"--template-options sets '{name}', which the model's chat template does not take."
                    f"{suggest(name, self.option_names)} Correct it, or leave it out."
                )

    @functools.cached_property
    def option_names(self) -> set[str]:
        from jinja2 import Environment, TemplateError, nodes

        parse = Environment(extensions=["jinja2.ext.loopcontrols"]).parse
        named = self._tokenizer.chat_template
        sources = named.values() if isinstance(named, dict) else [named]
        try:
            trees = (parse(_GENERATION_TAG.sub("", source)) for source in sources)
            read = {each.name for tree in trees for each in tree.find_all(nodes.Name) if each.ctx == "load"}
            return read - set(_OURS)
        except (TemplateError, RecursionError) as error:
            raise LoraKitError(f"The model's chat template is broken ({error}). Use --template plain.") from error

    def write(self, messages: Messages, tools: Tools, where: str, ready: bool, options: Options = None) -> str:
        """`ready` asks for the opening of an assistant turn at the end. `options` are a row's own."""
        ours = dict(zip(_OURS, (list(messages), tools, ready), strict=True))
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
            return self._runner.run(source, {**self._variables, **(options or {}), **ours})
        except LoraKitError:
            raise
        except Exception as error:  # templates are programs, and raise what they like
            problem = f"refuses this conversation ({str(error)[:300]!r})"
            raise template_error(where, problem, "Fix the row, or use --template plain") from error


class PlainTemplate:
    """`plain` has labels, and `raw` has none."""

    option_names: frozenset[str] = frozenset()

    def __init__(self, has_labels: bool, has_encoder: bool, opening: str, end: str) -> None:
        self._has_labels, self._has_encoder, self._opening, self._end = has_labels, has_encoder, opening, end

    def write(self, messages: Messages, tools: Tools, where: str, ready: bool, options: Options = None) -> str:
        labelled = self._has_labels and not (self._has_encoder and len(messages) == 1)
        lines = [
            (f"{message['role'].title()}: " if labelled else "")
            + message["content"]
            + (self._end if message["role"] == "assistant" and not self._has_encoder else "")
            for message in messages
        ]
        text = self._opening + "\n".join(lines + ["Assistant:"] * (ready and labelled)).removeprefix(self._opening)
        return text + self._end if self._has_encoder else text

    def answer(self, content: str) -> str:
        """What follows a prompt, up to the end token."""
        return f" {content}" if self._has_labels and not self._has_encoder else content


Template = ModelTemplate | PlainTemplate
