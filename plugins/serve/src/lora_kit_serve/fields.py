"""Reads a request's body. Each field is honoured, has no bearing on the answer, or is refused by name."""

import re
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

from lora_kit.commands import DecodeSettings, suggest
from lora_kit_serve.bodies import Body, ChatBody, TextBody
from lora_kit_serve.errors import ApiError, brief, explained

MOST_PARTS = 1 << 16  # objects, arrays and keys in a body
SERVERS_OWN = ("samples", "batch_size", "token_budget")  # decoding options that the server does not pass on
_NOT_IN_REQUESTS = (*SERVERS_OWN, "calls", "enforce")
_NEVER = 1e4  # an end penalty that no logit outweighs
_JSON_TYPES: dict[str, Any] = {"object": dict, "array": list | str, "string": str}
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NO_BEARING = (
    "user", "safety_identifier", "metadata", "service_tier", "prediction", "store",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
)  # fmt: skip
# Fields of OpenAI and vLLM that we cannot honour, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("repetition_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "continue_final_message"), (False,)),
    **dict.fromkeys(("functions", "stop_token_ids"), ([],)),
    **dict.fromkeys(("audio", "moderation", "web_search_options", "prompt_logprobs"), ()),
    "add_generation_prompt": (True,),
    "function_call": ("none",),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}

Kind = TypeVar("Kind", bound=Body)


def read_object(raw: bytes) -> dict[str, Any]:
    """Without its nulls."""
    if sum(map(raw.count, b"{[:")) > MOST_PARTS and sum(map(_STRING.sub(b"", raw).count, b"{[:")) > MOST_PARTS:
        message = f"The body has over {MOST_PARTS:,} objects, arrays and keys, which is the limit. Shorten it."
        raise ApiError(message, status=413, code="request_too_large")
    try:  # unlike `json`, this refuses lone surrogates and deep nesting
        given = pydantic_core.from_json(raw, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}. Check its syntax, and that it is UTF-8.") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object of named fields.")
    return {name: value for name, value in given.items() if value is not None}


def parse_body(
    given: dict[str, Any], kind: type[Kind], decoding: Mapping[str, FieldInfo]
) -> tuple[Kind, dict[str, Any]]:
    """The body, and the options among `decoding` that it sets, as `generate` takes them."""
    ceiling = given.pop("max_completion_tokens", None)
    if ceiling is not None and given.setdefault("max_tokens", ceiling) != ceiling:
        raise ApiError("max_completion_tokens and max_tokens differ. Give one of them.", "max_completion_tokens")
    options = {}
    for name in [name for name in given if name not in kind.model_fields]:
        value = given.pop(name)
        if name in decoding and name not in _NOT_IN_REQUESTS:
            options[name] = _checked_option(name, value, decoding[name])
        elif name not in _NO_BEARING:
            _check_neutral(name, value, {*kind.model_fields, *decoding} - {*_NOT_IN_REQUESTS})
    try:
        body = kind.model_validate(given)
    except pydantic.ValidationError as error:
        raise explained(error).renamed({} if ceiling is None else {"max_tokens": "max_completion_tokens"}) from None
    _check_combination(body, options)
    if body.ignore_eos:
        options["end_penalty"] = _NEVER
    if body.stop is not None:
        options["stop"] = list(filter(None, body.stop))
    return body, options


def marked(field: FieldInfo, mark: str) -> Any:
    """Whether a plugin's option `constrains`, or the `request_type` in which a client can give it."""
    return field.json_schema_extra.get(mark) if isinstance(field.json_schema_extra, dict) else None


def _check_combination(body: Body, options: Mapping[str, Any]) -> None:
    if body.best_of not in (None, body.n):
        raise ApiError("best_of is not supported, unless it equals n. Leave it out.", "best_of")
    if body.max_tokens and body.max_new_tokens and body.max_new_tokens > body.max_tokens:
        raise ApiError("max_new_tokens is over max_tokens. Give one of them.", "max_new_tokens")
    if isinstance(body, TextBody) and body.suffix and options.get("end_penalty"):
        message = "end_penalty does not apply with a suffix: the gap has a fixed length. Leave it out."
        raise ApiError(message, "end_penalty")
    if isinstance(body, TextBody) and body.echo and body.alternatives is not None:
        raise ApiError("A prompt's tokens have no logprobs here. Leave out either echo or logprobs.", "echo")
    if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true. Set that too.", "top_logprobs")
    if isinstance(body, ChatBody) and body.add_generation_prompt == body.continue_final_message:
        message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
        raise ApiError(message, "add_generation_prompt")


def _checked_option(name: str, value: Any, field: FieldInfo) -> Any:
    """Free text could be a path, in the hands of a plugin, unless its option says what a request may give."""
    if kind := marked(field, "request_type"):
        if not isinstance(value, _JSON_TYPES[kind]):
            raise ApiError(f"{name} cannot be {brief(value)}. Give it as a JSON {kind}.", name)
        return value
    is_named = isinstance(value, str) and (name in DecodeSettings.model_fields or value in _literals(field.annotation))
    if not isinstance(value, int | float) and not (is_named and len(value) <= 256):
        raise ApiError(f"{name} cannot be {brief(value)}. A request can give a number, or one of its choices.", name)
    return None if name == "top_k" and value in (0, -1) else value  # which is how vLLM turns it off


def _literals(annotation: Any) -> list[Any]:
    inside = typing.get_args(annotation)
    return list(inside) if typing.get_origin(annotation) is Literal else [x for i in inside for x in _literals(i)]


def _check_neutral(name: str, value: Any, known: set[str]) -> None:
    if name not in _NEUTRAL:
        hint = " Use n." if name == "samples" else f"{suggest(name, known)} Leave it out."
        raise ApiError(f"This endpoint has no field {brief(name)}.{hint}", name[:80], code="unknown_parameter")
    if value not in _NEUTRAL[name]:
        hint = "Use tools." if name.startswith("function") else "Leave it out."
        raise ApiError(f"{name}={brief(value)} is not supported. {hint}", name, code="unsupported_parameter")
