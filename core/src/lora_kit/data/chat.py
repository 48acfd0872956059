"""A model's way of writing chats: prompts, the answers in them, and the tokens that end an answer."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from reprlib import repr as brief
from typing import Any

from lora_kit.common import LoraKitError, WarnOnce, digest, read_json, suggest
from lora_kit.data import reasoning
from lora_kit.data.attachments import Attachments
from lora_kit.data.probing import ANSWER, QUESTION, THOUGHT, ProbedTemplate
from lora_kit.data.reading.reader import ChatReader, Reader
from lora_kit.data.reading.rows import Notices, Row, RowError, check_value, field_error, normal_name
from lora_kit.data.reading.standard import Conversation, Layouts, Message, Prompt
from lora_kit.data.template_fit import message_text
from lora_kit.data.templates import Messages, ModelTemplate, PlainTemplate, Template, Tools
from lora_kit.data.turn_writer import TurnWriter
from lora_kit.data.vocabulary import Vocabulary
from lora_kit.plugin import Backbone
from lora_kit.plugin.registry import registry
from lora_kit.settings import ReadSettings, SourceSettings
from lora_kit.sources import Source

MOST_TOKENS = 1 << 17  # of a prompt, for a model that states no limit
CHAT_OPTIONS = ("template_options", "parse_control_tokens", "processor_options")  # recorded only when set


class ChatFormat:
    _vocabulary_type = Vocabulary

    def __init__(
        self,
        tokenizer: Any,
        backbone: Backbone,
        source: Source,
        settings: SourceSettings,
        mask_token: str | None,
        warn_once: WarnOnce,
        attachments: Attachments | None = None,
    ) -> None:
        self.tokenizer, self.warn_once, self.attachments = tokenizer, warn_once, attachments
        self._settings, self._plugins = settings, list(registry().plugins)
        self._layouts = Layouts(settings, attachments)
        self.template = "plain" if settings.template == "auto" and not tokenizer.chat_template else settings.template
        self.has_encoder = backbone.pattern == "encoder-decoder"
        self.end_id: int = tokenizer.eos_token_id
        # The options that were set. An adapter must be used with those that it was trained with.
        self.options = {name: value for name in CHAT_OPTIONS if (value := getattr(settings, name))}
        if settings.template_options and self.template != "auto":
            raise LoraKitError(
                f"--template-options is for a model's own template, not '{self.template}'. Leave it out, or overrule "
                "an adapter's with --template-options '{}'."
            )
        declared = self._declared_end_tokens(source)
        self._end_tokens = [tokenizer.eos_token, *backbone.end_tokens, *declared]
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        controls = [*backbone.end_tokens, *added.intersection(declared), *filter(None, [mask_token])]
        controls += [attachments.token] if attachments else []
        self.vocabulary = self._vocabulary_type(tokenizer, controls, attachments)
        if settings.parse_control_tokens:
            self.vocabulary.parse_typed_controls(but=mask_token)

    @property
    def layouts(self) -> Layouts:
        if self._plugins != registry().plugins:  # one was registered or switched off since
            self._layouts, self._plugins = Layouts(self._settings, self.attachments), list(registry().plugins)
        return self._layouts

    @functools.cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        facts = (
            self.template,
            self.has_encoder,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            sorted(self.vocabulary.control_ids),
            sorted(self.stop_ids),
            self.options,
            type(self).__name__,
        )
        return digest([tokenizer.backend_tokenizer.to_str(), *facts])

    @functools.cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end an answer or a tool call."""
        return [token for token in (*self._writer.end_tokens, *self._end_tokens) if token in self.vocabulary.ids]

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary.ids[token] for token in self.stop_tokens)

    @property
    def turn_end_id(self) -> int:
        return self.vocabulary.ids[self._writer.turn_end]

    @functools.cached_property
    def opening(self) -> str:
        """What the tokenizer puts before any text, such as a start token."""
        marked, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        return "".join(self.tokenizer.convert_ids_to_tokens(marked[: marked.index(bare[0])]))

    def reader(self, sources: Sequence[str], settings: ReadSettings) -> Reader:
        return ChatReader(sources, settings, self.layouts)

    def read_prompt(
        self, row: Row, max_length: int | None, *, system: str | None, as_trained: bool, continues: bool
    ) -> Prompt:
        """A row of its `reader`, by the rules that `lora_kit.Prompts` describes."""
        asked, start, answer, references = self.layouts.question(row, as_trained, continues)
        asked = asked.with_system(system)
        spelt = {normal_name(key): key for key in row.spellings if normal_name(key) not in row.mapped}
        columns = {spelt.get(name, name): value for name, value in row.fields.items()}
        reference = message_text(answer) if answer else None
        return Prompt(
            row.where,
            asked.messages + [{"role": "assistant", "content": start}] * bool(start),
            asked.tools,
            self.prompt_ids(asked, max_length or MOST_TOKENS, start),
            reference,
            answer.get("reasoning_content") if answer else None,
            asked.template_options,
            columns,
            references or tuple(filter(None, [reference])),
            row.as_stored | {name: row.fields[name] for name in row.mapped},
        )

    def render(self, messages: Messages, tools: Tools, where: str, ready: bool) -> str:
        """`ready` ends the text with the opening of an assistant turn."""
        return self._writer.render(messages, tools, where, ready)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        template_options: Mapping[str, Any] | None = None,
        max_length: int | None = None,
        start: str = "",
        guest: list[object] | None = None,
    ) -> list[int]:
        """A user's chat as training would write it, with any `start` of its answer. It must not fill `max_length`.

        For a stranger's chat, give an empty list as `guest`. It may then name no file, and its images are forgotten
        with that list.
        """
        where, options = "The prompt", dict(template_options or {})
        check_value(options, where, "template_options")
        known = self._option_names
        for name in (name for name in options if name not in known):
            reason = f"has {brief(name)}, which the chat template does not take.{suggest(name, known)} Remove it."
            raise field_error(where, "template_options", reason)
        chat = dataclasses.replace(self.layouts.chat(where, messages, tools, guest), template_options=options)
        return self.prompt_ids(chat, max_length, start)

    def encode_text(self, text: str, *, max_length: int | None = None) -> list[int]:
        """A user's text as a prompt to continue: with any start token, and no template. Refused as by `encode`."""
        vocabulary = self.vocabulary
        ids = vocabulary.encode(self.opening) + vocabulary.encode_start(vocabulary.escape(text), max_length)
        ids += [self.end_id] * self.has_encoder
        if max_length and len(ids) >= max_length:
            raise _no_room("The prompt", len(ids), max_length)
        return ids

    def prompt_ids(self, conversation: Conversation, max_length: int | None = None, start: str = "") -> list[int]:
        """The whole conversation and any `start` of the next answer, which must have room within `max_length`."""
        if start and self.has_encoder:
            raise RowError(f"{conversation.where}: an encoder-decoder cannot continue an answer. Remove that turn.")
        if conversation.notices is None:  # from Python, so no reader will announce them
            notices = Notices()
            ids = self.prompt_ids(dataclasses.replace(conversation, notices=notices), max_length, start)
            for kind, line in notices.lines().items():
                self.warn_once(line, key=kind)
            return ids
        count = len(conversation.messages)  # each takes a token at least
        if not max_length or count < max_length:
            ids = self.vocabulary.encode_start(self._prompt_text(conversation, start), max_length)
            if not max_length or (count := len(ids)) < max_length:
                return ids
        raise _no_room(conversation.where, count, max_length)

    def turns(self, conversation: Conversation, only_last: bool = False) -> Iterator[tuple[str, str]]:
        """For each turn to train on, the text before it and its own text with its end token. Both are escaped."""
        return self._writer.turns(conversation, only_last)

    def answer_text(self, ids: Sequence[int], prompt: Sequence[int] = (), is_whole: bool = True) -> str:
        """What generated tokens say, up to the first end token, and without an empty block of reasoning."""
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), len(ids))
        text = self.vocabulary.decode(ids[:end])
        text = text.removeprefix(" ") if self.template == "plain" else text
        return reasoning.without_empty_reasoning(text, self.reasoning_tags, self._opens_reasoning(prompt), is_whole)

    def continued_text(self, ids: Sequence[int]) -> str:
        """What they add to a text: as `answer_text`, but with any leading space, which decoders drop at the start."""
        decode, lead = self.vocabulary.decode, [self.end_id]
        own = itertools.takewhile(lambda token: token not in self.stop_ids, ids)
        return decode([*lead, *own]).removeprefix(decode(lead))

    def read_answer(self, text: str, prompt: Sequence[int] = (), ids: Sequence[int] = ()) -> Message:
        """An answer's text as a message, with any `reasoning_content` apart from its `content`.

        The ids of its `prompt` and its own tell if it ended within reasoning that the template began.
        """
        if is_open := self.ends_in_reasoning(prompt):
            written = self.vocabulary.decode(ids)  # with any empty block's end, which the text has lost
            is_open = not any(closing in written for _, closing in self.reasoning_tags)
        thought, answer = reasoning.split_answer(text, self.reasoning_tags, is_open)
        _, start, _, end = self._frames[0]
        message = {"role": "assistant", "content": answer.removeprefix(start).removesuffix(end)}
        return message | {"reasoning_content": thought} if thought.strip() else message

    def final_answer(self, text: str, prompt: Sequence[int] = (), ids: Sequence[int] = ()) -> str:
        """What an answer says after its reasoning."""
        return self.read_answer(text, prompt, ids)["content"].strip()

    def _opens_reasoning(self, prompt: Sequence[int]) -> bool:
        end = self.vocabulary.decode(prompt[-8:]).rstrip() if len(prompt) else ""
        return any(opening and end.endswith(opening) for opening, _ in self.reasoning_tags)

    def ends_in_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the template, or a row's start of the answer, has opened reasoning that the answer goes on with."""
        header = reasoning.without_empty_block(self._frames[0].prompt.rpartition(QUESTION["content"])[2]).strip()
        _, found, start = self.vocabulary.decode(prompt).rpartition(header) if header else ("", "", "")
        is_begun = any(
            opening and start.rfind(opening) > start.rfind(closing) for opening, closing in self.reasoning_tags
        )
        return bool(found and is_begun) or self._opens_reasoning(prompt)

    def _with_reasoning_apart(self, message: Message) -> Message:
        """An earlier answer that comes back as it was given, in tags that the template would take for text."""
        is_tagged = any(
            opening and message["content"].lstrip().startswith(opening) for opening, _ in self.reasoning_tags[1:]
        )
        if message["role"] != "assistant" or not is_tagged or "reasoning_content" in message:
            return message
        return message | self.read_answer(message["content"])

    def _prompt_text(self, conversation: Conversation, start: str) -> str:
        messages = list(map(self._with_reasoning_apart, conversation.messages))
        text = self._writer.prompt(dataclasses.replace(conversation, messages=messages))
        if not start:
            return text
        escape = self.vocabulary.escape
        start = escape(start).replace(escape(reasoning.OPEN), reasoning.OPEN)
        start = start.replace(escape(reasoning.CLOSE), reasoning.CLOSE)
        if reasoning.OPEN in start:  # in place of the template's
            text = reasoning.without_empty_block(text)
        return text + " " * (self.template == "plain") + start

    @functools.cached_property
    def reasoning_tags(self) -> list[reasoning.Tags]:
        """What opens reasoning and what closes it: the usual tags, then any of the template's own."""
        usual = reasoning.OPEN, reasoning.CLOSE
        plain, reasoned = self._frames
        opening = reasoned.start.strip() or reasoned.prompt.removeprefix(plain.prompt).strip()
        closing = reasoned.closing.strip()
        return [usual, (opening, closing)] if closing and reasoning.CLOSE not in closing else [usual]

    @functools.cached_property
    def _frames(self) -> list[reasoning.Frame]:
        """Of an answer without reasoning, and of one with."""
        frames = []
        for message in (ANSWER, ANSWER | {"reasoning_content": THOUGHT}):
            ((prompt, text),) = self.turns(Conversation("A test chat", [QUESTION, message]))
            before, _, after = text.removesuffix(self._writer.turn_end).rpartition(ANSWER["content"])
            opening, _, closing = before.partition(THOUGHT)
            start = "" if self.template == "plain" and not opening.strip() else opening
            frames.append(reasoning.Frame(prompt, start, closing, after))
        return frames

    @property
    def _option_names(self) -> Collection[str]:
        return self._template.option_names

    @functools.cached_property
    def _template(self) -> Template:
        if self.template == "auto":
            return ModelTemplate(self.tokenizer, self.options.get("template_options", {}))
        return PlainTemplate(self.template == "plain", self.has_encoder, self.opening, self.tokenizer.eos_token)

    @functools.cached_property
    def _writer(self) -> TurnWriter:
        return TurnWriter(ProbedTemplate(self._template, self.vocabulary, self._end_tokens), self.vocabulary)

    def _declared_end_tokens(self, source: Source) -> list[str]:
        """Those of generation_config.json. An id that the tokenizer lacks is never generated."""
        path = source.folder and source.folder / "generation_config.json"
        given = read_json(path).get("eos_token_id") if path and path.exists() else None
        ids = [] if given is None else given if isinstance(given, list) else [given]
        if not all(type(each) is int for each in ids):
            raise LoraKitError(f"In {path}, eos_token_id is neither a token's id nor a list of ids. Fix it.")
        added = self.tokenizer.added_tokens_decoder  # which alone has them as they are typed
        known = (each for each in ids if 0 <= each < 1 << 31)
        tokens = (
            added[each].content if each in added else self.tokenizer.convert_ids_to_tokens(each) for each in known
        )
        return list(filter(None, tokens))


def _no_room(where: str, count: int, max_length: int) -> RowError:
    reason = (
        f"the prompt has at least {count:,} tokens, the model takes {max_length:,}, which leaves no room to answer. "
        "Shorten it."
    )
    return RowError(f"{where}: {reason}", code="context_length_exceeded", reason=reason)
