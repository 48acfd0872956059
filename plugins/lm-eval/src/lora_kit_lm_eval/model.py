"""A lora-kit model as lm-eval's `LM`."""

import collections
import dataclasses
import functools
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import lm_eval.models  # noqa: F401 - lm-eval registers its own backends only while its registry is empty
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.defaults import DEFAULT_MAX_LENGTH
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from lora_kit import LazyModel, Likelihood, LoraKitError, Model
from lora_kit.commands import DecodeSettings, ModelSettings, decoding_options, log, progress, split_options, takes
from lora_kit.objectives import content_digest
from lora_kit_lm_eval.answers import Prompt, Responder
from lora_kit_lm_eval.keywords import LMOptions
from lora_kit_lm_eval.replicas import check_same, shared_map
from lora_kit_lm_eval.settings import RequestSettings

Pair = tuple[list[int], list[int]]
FOR_LIKELIHOODS_TOO = ("guidance", "seed", "token_budget")  # of the decoding options


@dataclasses.dataclass
class Counts:
    """Of the requests so far."""

    likelihoods: int = 0
    answers: int = 0
    passes: int = 0
    cut_off_answers: int = 0
    cut_off_while_reasoning: int = 0
    truncated_prompts: int = 0


@register_model("lora-kit")
class LoraKitLM(TemplateLM):
    """For `lm_eval.simple_evaluate`: a loaded model with its active adapter, or anything that `lora_kit.load` takes.

    `options` are those of `lora-kit benchmark` for the model, for decoding and for likelihoods. lm-eval's
    `batch_size="auto"` stands for the default, or for `max_batch_size` if that is lower.
    """

    @takes(ModelSettings, DecodeSettings, RequestSettings)
    def __init__(
        self,
        pretrained: Model | str | os.PathLike[str],
        *,
        max_batch_size: int | None = None,
        **options: Unpack[LMOptions],
    ) -> None:
        super().__init__()
        if re.fullmatch(r"auto(:\d+)?", str(options.get("batch_size"))):
            options["batch_size"] = _automatic_batch_size(max_batch_size)
        loading, self._decoding, self._settings = split_options(
            options, ModelSettings, decoding_options(), RequestSettings
        )
        check_one_sample(self._decoding)
        self.model = model = LazyModel(pretrained, loading).load()
        self.tokenizer, self._device = model.tokenizer, model.device
        self.backend = "seq2seq" if model.chat.has_encoder else "causal"
        self.max_length = self._settings.max_length or model.max_length
        self._counts, self._ignored = Counts(), set[str]()
        self._responder = Responder(model)
        self._reasoning: dict[tuple[str | None, int | None], list[str]] = {}  # by task and example, for each answer
        if self.max_length and self.max_length > (model.max_length or self.max_length):
            raise LoraKitError(f"--max-length is over the {model.max_length:,} tokens that the model takes. Lower it.")
        if self._settings.add_bos_token and self.tokenizer.bos_token_id is None:
            raise LoraKitError("This model's tokenizer has no start token. Give --no-add-bos-token.")
        if self._settings.add_eos_token and not model.backbone.is_diffusion:
            raise LoraKitError(f"No token of {model.backbone.name} sees those after it. Give --no-add-eos-token.")

    @property
    def eot_token_id(self) -> int:
        return self.model.chat.end_id

    @property
    def prefix_token_id(self) -> int:
        """What stands for an empty prompt."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """Names lm-eval's caches of prompts."""
        settings = self.model.settings
        facts = [self.model.chat.template, self.tokenizer.chat_template, settings.template_options]
        return content_digest([self.model.source.name, *facts])

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        name = self.model.chat.template
        return None if not chat_template else self.tokenizer.chat_template if name == "auto" else name

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """In the template that the model was loaded or trained with. Without the prompt, the last turn stays open."""
        chat = self.model.chat
        if add_generation_prompt:
            return chat.render(chat_history, None, "A task's prompt", True)
        space = " " if chat.template == "plain" else ""
        return self.apply_chat_template(chat_history[:-1]) + space + chat_history[-1]["content"]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        ids = self.tokenizer.encode(string, add_special_tokens=False, verbose=False)
        if add_special_tokens is False:
            return ids
        before, after = self._marks
        # A chat template may have written them already.
        return (before if ids[: len(before)] != before else []) + ids + (after if ids[-len(after) :] != after else [])

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        # A window's first token is only read. A diffusion model also needs a place for its last.
        size = (self.max_length or DEFAULT_MAX_LENGTH) - self.model.backbone.is_diffusion
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [list(get_rolling_token_windows(ids, self.prefix_token_id, size, 1)) for ids in texts]
        found = list(self._likelihoods([make_disjoint_window(each) for own in windows for each in own], []))
        values = (each.value for each in found)
        totals = [float(sum(next(values) for _ in own)) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        by_options: dict[str, list[int]] = collections.defaultdict(list)
        for index, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True, default=str)].append(index)
        batches = [(self._decoding_for(requests[own[0]].args[1]), own) for own in by_options.values()]
        prompts: dict[int, list[int]] = {}
        for settings, own in batches:
            ids = [self.tok_encode(requests[index].args[0]) for index in own]
            prompts.update(zip(own, self._fitted(ids, [settings.max_new_tokens] * len(own)), strict=True))
        check_same([list(prompts.values()), [settings.plain() for settings, _ in batches]], "their prompts")
        streams, texts, thoughts, unfinished = _streams(requests), [""] * len(requests), [""] * len(requests), 0
        with progress("Generating", len(requests)) as advance:
            for settings, own in batches:
                asked = {at: Prompt(prompts[at], streams[at]) for at in own}
                for index, response in self._responder.respond(asked, settings):
                    texts[index], thoughts[index] = response.text, response.reasoning or ""
                    if response.reasoning is None:
                        texts[index] = response.text.removeprefix(self._space_after(requests[index].args[0]))
                    elif response.is_cut_off and not response.text:
                        unfinished += 1
                    self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                    self._counts.answers += 1
                    self._counts.passes += response.passes
                    self._counts.cut_off_answers += response.is_cut_off
                    advance()
        self._reasoning = {}
        if any(thoughts):
            for request, thought in zip(requests, thoughts, strict=True):
                self._reasoning.setdefault((request.task_name, request.doc_id), []).append(thought)
        if unfinished:
            self._counts.cut_off_while_reasoning += unfinished
            log.warning(
                f"{unfinished:,} of {len(requests):,} answers were cut off while reasoning, and are scored as empty. "
                "Raise --max-new-tokens."
            )
        return texts

    def get_model_info(self) -> dict[str, Any]:
        """For the `config` of lm-eval's results."""
        options = self._settings.plain() | self._decoding.given()
        return {"lora_kit": {"model": self.model.origin(), "options": options, "counts": vars(self._counts).copy()}}

    def _space_after(self, prompt: str) -> str:
        """The `plain` template writes a space before an answer, which is no part of that answer."""
        return " " if self.model.chat.template == "plain" and prompt.endswith("\nAssistant:") else ""

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        space = self._space_after(context)
        return super()._encode_pair(context, space + continuation.removeprefix(space))

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        suffix = [self.eot_token_id] * self._settings.add_eos_token
        # A continuation can vanish into the prompt's last token, and then gets tokens of its own.
        answers = [ids or self.tok_encode(text, add_special_tokens=False) for (_, text), _, ids in requests]
        is_unread = not self.model.backbone.is_diffusion  # the last token of an answer
        prompts = self._fitted([ids for _, ids, _ in requests], [len(ids + suffix) - is_unread for ids in answers])
        results = [(0.0, True)] * len(requests)  # of an empty continuation
        wanted = [index for index, answer in enumerate(answers) if answer]
        found = self._likelihoods([(prompts[index], answers[index]) for index in wanted], suffix)
        for index, each in zip(wanted, found, strict=True):
            results[index] = each.value, each.is_greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return results

    def _usable(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    @property
    def _likelihood_options(self) -> dict[str, Any]:
        shared = {name: getattr(self._decoding, name) for name in FOR_LIKELIHOODS_TOO}
        return {"draws": self._settings.draws, **shared}

    def _likelihoods(self, pairs: Sequence[Pair], suffix: list[int]) -> Iterator[Likelihood]:
        def score(some: Sequence[Pair]) -> list[Likelihood]:
            prompts, answers = [prompt for prompt, _ in some], [answer for _, answer in some]
            return self.model.log_likelihood(prompts, answers, suffix=suffix, **self._likelihood_options)

        check_same([pairs, suffix, self._likelihood_options], "their prompts")
        # Enough to fill passes, and few enough to show progress.
        size = max(32, 256 // self._settings.draws) if self.model.backbone.is_diffusion else 256
        with progress("Scoring", len(pairs)) as advance:
            for found in shared_map(self.model, score, pairs, size):
                self._counts.likelihoods += 1
                advance()
                yield found

    def _decoding_for(self, generation_kwargs: Mapping[str, Any]) -> DecodeSettings:
        """Our options, then the task's, then the adapter's and the backbone's."""
        asked, given = dict(normalize_gen_kwargs(dict(generation_kwargs))), self._decoding.given()
        also = asked.pop("stop", None) or []  # as some backends call `until`
        stop = [*asked.pop("until"), *([also] if isinstance(also, str) else also), *given.get("stop", ())]
        asked["max_new_tokens"] = asked.pop("max_gen_toks")
        asked.setdefault("temperature", float(asked["do_sample"]))
        del asked["do_sample"]
        if unknown := sorted(asked.keys() - (type(self._decoding).options().keys() - {"samples"})):
            if not self._ignored.issuperset(unknown):
                log.warning(f"A task asks to generate with {', '.join(unknown)}, which lora-kit lacks and leaves out.")
            self._ignored.update(unknown)
            asked = {name: value for name, value in asked.items() if name not in unknown}
        for name in ("top_k", "top_p"):  # tasks switch them off with 0 or -1, and also set them when greedy
            if (asked.get(name) or 0) <= 0 or not (asked | given)["temperature"]:
                asked.pop(name, None)
        settings = self.model.decoding(**self._usable(asked | given | {"stop": list(filter(None, stop))}))
        if self.max_length and settings.max_new_tokens >= self.max_length and not self.model.chat.has_encoder:
            raise LoraKitError(
                f"An answer of {settings.max_new_tokens:,} tokens leaves no room for a prompt within "
                f"{self.max_length:,}. Lower --max-new-tokens."
            )
        return settings

    def _fitted(self, prompts: Sequence[list[int]], answer_lengths: Sequence[int]) -> list[list[int]]:
        """The end of each prompt that leaves room for its answer."""
        prompts = [prompt or [self.prefix_token_id] for prompt in prompts]
        if not (limit := self.max_length):
            return prompts
        rooms = [limit - (0 if self.model.chat.has_encoder else length) for length in answer_lengths]
        if min(rooms, default=1) < 1:
            raise LoraKitError(
                f"A continuation leaves no room for its prompt within {limit:,} tokens. Raise any --max-length, or "
                "leave out the task."
            )
        if lost := [len(prompt) - room for prompt, room in zip(prompts, rooms, strict=True) if len(prompt) > room]:
            self._counts.truncated_prompts += len(lost)
            log.warning(
                f"{len(lost):,} of {len(prompts):,} prompts lose up to {max(lost):,} tokens from their start, to fit "
                f"{limit:,} with their answers. A lower --num-fewshot or --max-new-tokens may avoid that."
            )
        return [prompt[-room:] for prompt, room in zip(prompts, rooms, strict=True)]

    @functools.cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after a prompt. Only an encoder's input is closed."""
        marked, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        start = marked.index(bare[0])
        before = marked[:start] or [self.tokenizer.bos_token_id] * self._settings.add_bos_token
        return before, marked[start + len(bare) :] if self.model.chat.has_encoder else []


def check_one_sample(decoding: DecodeSettings) -> None:
    if decoding.samples > 1:
        raise LoraKitError("--samples does not apply: a task's `repeats` says how many answers it takes. Leave it out.")


def _automatic_batch_size(most: int | None) -> int | None:
    """The token budget already bounds a pass's memory, so there is no size to search for."""
    if most is None:
        return None
    if not str(most).isdecimal() or int(most) < 1:
        raise LoraKitError(f"max_batch_size cannot be {most!r}. Give a whole number from 1, or leave it out.")
    return min(int(most), DecodeSettings().batch_size)


def _streams(requests: Sequence[Instance]) -> list[int]:
    """A number for each request's random draws. It depends on the prompt and the repeat, and on no other request."""
    seen: collections.Counter[int] = collections.Counter()
    streams = []
    for request in requests:
        prompt = zlib.crc32(request.args[0].encode(errors="replace"))
        streams.append(seen[prompt] << 32 | prompt)
        seen[prompt] += 1
    return streams
