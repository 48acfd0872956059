"""The command. It imports torch only when it runs."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from lora_kit.commands import (
    DecodeSettings,
    LoraKitError,
    ModelArgument,
    ModelSettings,
    SystemOption,
    canvas_view,
    command,
    decoding_options,
    log,
    printable,
    split_options,
)

_HELP = """Enter sends, and Alt-Enter starts a new line. Ctrl-C stops an answer, and Ctrl-D or /exit ends the chat.
/clear forgets the conversation, /undo its last turn, and /system TEXT sets the system prompt.
/image FILE shows the model an image with your next message. // sends a slash."""


@command(ModelSettings, decoding_options())
def chat(model: ModelArgument, system: SystemOption = None, **options: Any) -> None:
    from lora_kit.model import load

    loading, decoding = split_options(options, ModelSettings, decoding_options())
    if decoding.samples > 1:
        raise LoraKitError("A chat takes one answer a turn. Leave out --samples, or use `generate`.")
    loaded = load(model, **loading.given())
    settings = loaded.decoding(**decoding.given())
    conversation = Conversation(loaded, settings, system)
    if settings.cache != "none":
        log.info(f"Decoding with the {settings.cache} cache, which is approximate.")
    log.info(_HELP)
    for line in _lines():
        word, *rest = line.strip().split(maxsplit=1) or [""]
        if word in ("/exit", "/quit"):
            return
        if word == "/clear":
            conversation.messages, conversation.images = [], []
        elif word == "/image":
            conversation.add_image("".join(rest).strip("'\""))  # a terminal quotes a file that is dropped on it
        elif word == "/undo":
            del conversation.messages[-2:]
        elif word == "/system":
            conversation.system = "".join(rest)
        elif word.startswith("/") and not word.startswith("//"):
            log.warning(_HELP if word == "/help" else f"There is no command {word}.\n{_HELP}")
        elif word:
            with contextlib.suppress(KeyboardInterrupt):  # before the first pass, or pressed twice
                conversation.answer(line.replace("//", "/", word.startswith("//")))


class Conversation:
    def __init__(self, model: Any, settings: DecodeSettings, system: str | None) -> None:
        from lora_kit.model import Engine

        self.system, self._model, self._settings, self._asked = system, model, settings, 0
        self.messages: list[dict[str, str]] = []
        self.images: list[str] = []  # for the next message, as their marks
        self._engine = Engine(model, token_budget=settings.token_budget)  # it keeps the earlier turns' keys

    def add_image(self, path: str) -> None:
        """It is read now, so that the chat outlives the file."""
        message = {"role": "user", "content": [{"type": "image", "path": path}]}
        try:
            self.images.append(self._model.chat.layouts.chat("/image", [message]).messages[0]["content"])
        except LoraKitError as error:
            log.warning(str(error))

    def answer(self, text: str) -> None:
        """Print the answer, and keep the turn unless it came to nothing."""
        opening = [{"role": "system", "content": self.system}] if self.system else []
        question = {"role": "user", "content": "".join(self.images) + text}
        self.images, self._asked = [], self._asked + 1
        try:
            made = self._engine.add([*opening, *self.messages, question], self._settings, stream=(self._asked - 1, 0))
        except LoraKitError as error:
            return log.warning(str(error) + " /clear or /undo makes room." * (error.code == "context_length_exceeded"))
        try:
            with canvas_view(self._model) as show:
                for update in self._engine.run():
                    show(update)
        except KeyboardInterrupt:
            made.cancel()
        if made.error:
            raise made.error
        print(printable(made.text) if sys.stdout.isatty() else made.text, flush=True)
        if made.finish_reason in ("cancelled", "length"):
            log.info("[stopped]" if made.finish_reason == "cancelled" else "[cut off by --max-new-tokens]")
        if made.text.strip():
            prompt = made.decoder.request.prompt.tolist()
            self.messages += [question, self._model.chat.read_answer(made.text.replace("\0", ""), prompt, made.ids)]


def _lines() -> Iterator[str]:
    """What the user sends: from a terminal with editing and history, or else a line at a time."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\n") for line in sys.stdin)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # drops the line
            continue
        except EOFError:
            return
