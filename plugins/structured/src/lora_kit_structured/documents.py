"""A JSON schema as a document: its draft, its references and its keywords. Nothing is ever fetched."""

import functools
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from lora_kit import LoraKitError

MOST_DEPTH, MOST_BRANCHES = 64, 1024
_NOTES = {
    *("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"),
}
# Keywords that go with others, or that an older draft had.
_COMPANIONS = {"exclusiveMinimum", "exclusiveMaximum", "then", "else", "minContains", "maxContains", "dependencies"}
_OLD_DRAFTS = jsonschema.Draft4Validator, jsonschema.Draft6Validator, jsonschema.Draft7Validator
_HOLD_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "not"}
_HOLD_A_LIST, _HOLD_NAMED = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}, {"properties", "patternProperties"}


@dataclass(frozen=True, eq=False)
class Part:
    """A schema within the document. One that is `barred_by` a keyword is one that a value must not fit."""

    schema: Any
    place: str
    resolver: Any
    barred_by: str = ""
    is_ours: bool = False  # a demand that we add, and that a validator does not make


Branch = Sequence[Part]  # all of which apply to one value


class Document:
    def __init__(self, text: str, ignored: Collection[str]) -> None:
        try:
            schema = parse(text)
        except ValueError as error:
            refuse(Part(None, "#", None), f"is not JSON ({error}). Fix it")
        _check_root(schema)
        draft, self._ignored = draft_of(schema), ignored
        self._is_old = draft in _OLD_DRAFTS
        waived = {name: lambda *_: () for name in ignored if name != "oneOf"}
        self.validator = validator_of(schema, waived)
        self._metaschema = draft(draft.META_SCHEMA)
        self._specification = referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA))
        self._keywords: dict[int, tuple[Any, dict[str, Any]]] = {}
        self.unknown: dict[str, str] = {}  # keywords that mean nothing to a validator, each with its first place
        self.unenforced: dict[str, str] = {}  # those that do, and that we cannot hold an answer to
        self.keywords(Part(schema, "#", None))
        self.root = Part(schema, "#", referencing.Registry().resolver_with_root(self._resource(schema)))

    def keywords(self, part: Part) -> dict[str, Any]:
        """Those that bear on a value. They are checked when first asked for, so that unused parts cost nothing."""
        if id(part.schema) not in self._keywords:
            self._keywords[id(part.schema)] = part.schema, {} if isinstance(part.schema, bool) else self._read(part)
        return self._keywords[id(part.schema)][1]

    def child(self, part: Part, *keys: str | int) -> Part:
        schema = functools.reduce(lambda value, key: value[key], keys, part.schema)
        self.keywords(found := Part(schema, "/".join([part.place, *map(str, keys)]), part.resolver))
        if isinstance(schema, bool):
            return found
        return replace(found, resolver=part.resolver.in_subresource(self._resource(schema)))  # it may have an $id

    def fits(self, value: Any, parts: Branch) -> bool:
        errors = (self.validator.descend(value, part.schema, resolver=part.resolver) for part in parts)
        try:
            return all(
                (next(own, None) is None) != bool(part.barred_by) for part, own in zip(parts, errors, strict=True)
            )
        except referencing.exceptions.Unresolvable as error:
            refuse(self.root, unresolved(error.ref))
        except re.error as error:
            refuse(self.root, f"has a pattern that is not in Python's syntax ({error}). Fix it")

    def branches(self, parts: Branch, path: tuple[int, ...] = ()) -> list[Branch]:
        """The ways to fit all the parts, with references followed and each alternative apart."""
        return _crossed([self._branches_of(part, path) for part in parts], parts)

    def _branches_of(self, part: Part, path: tuple[int, ...]) -> list[Branch]:
        if id(part.schema) in path or len(path) > MOST_DEPTH:
            refuse(part, f"refers to itself before any value, or has a chain of over {MOST_DEPTH} references. Fix it")
        keywords, path = self.keywords(part), (*path, id(part.schema))
        factors: list[list[Branch]] = [[[part]] if part.schema is not False else []]
        if "$ref" in keywords:
            factors.append(self._branches_of(self._target(part, keywords["$ref"]), path))
        if tag := _discriminator(part.schema):  # pydantic needs it even where it has a default
            factors.append([[Part({"required": [tag]}, part.place, part.resolver, is_ours=True)]])
        if "not" in keywords:
            factors.append([[replace(self.child(part, "not"), barred_by="not")]])
        factors += [self._branches_of(each, path) for each in self._listed(part, "allOf")]
        for name in (name for name in ("anyOf", "oneOf") if name in keywords):
            listed = self._listed(part, name)
            rivals = [replace(each, barred_by=name) for each in listed if name == "oneOf" and name not in self._ignored]
            factors.append(
                [
                    [*branch, *rivals[:at], *rivals[at + 1 :]]
                    for at, each in enumerate(listed)
                    for branch in self._branches_of(each, path)
                ]
            )
        return _crossed(factors, [part])

    def _listed(self, part: Part, name: str) -> list[Part]:
        return [self.child(part, name, at) for at in range(len(self.keywords(part).get(name, ())))]

    def _target(self, part: Part, reference: str) -> Part:
        try:
            found = part.resolver.lookup(reference)
        except referencing.exceptions.Unresolvable:
            refuse(part, unresolved(reference))
        return Part(found.contents, reference, found.resolver)

    def _resource(self, schema: Any) -> Any:
        return self._specification.create_resource(schema)

    def _read(self, part: Part) -> dict[str, Any]:
        shallow = dict(_emptied(part.schema)) if isinstance(part.schema, dict) else part.schema
        if error := jsonschema.exceptions.best_match(self._metaschema.iter_errors(shallow)):
            place = replace(part, place="/".join([part.place, *map(str, error.absolute_path)]))
            advice = "Fix it" + ', or name an older draft in "$schema"' * (not self._is_old)
            refuse(place, f"is not valid: {error.message[:200].replace('[{}]', 'a list')}. {advice}")
        known = {*self.validator.VALIDATORS, *_COMPANIONS}
        if "$ref" in part.schema and self._is_old:  # where all beside it is void
            known = {"$ref"}
        for name in part.schema.keys() - known - _NOTES - {*self._ignored}:
            if not name.startswith("x-"):
                self.unknown.setdefault(name, part.place)
        dropped = {*self._ignored} - {"oneOf"}  # which is then taken as anyOf
        keywords = {name: value for name, value in part.schema.items() if name in known - dropped}
        for pattern in [*keywords.get("patternProperties", ()), keywords.get("pattern", "")]:
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                refuse(part, f"has the pattern {pattern[:200]}, which is not in Python's syntax ({error}). Fix it")
        return keywords


def refuse(part: Part, problem: str) -> NoReturn:
    raise LoraKitError(problem if part.place == "#" else f"{problem}. See {part.place[:300]}", code="invalid_schema")


def _discriminator(schema: Any) -> str | None:
    match schema:
        case {"discriminator": {"propertyName": str(name)}} if "oneOf" in schema or "anyOf" in schema:
            return name
    return None


def unresolved(reference: str) -> str:
    return f"refers to {reference[:200]}, which is not in it. Nothing is fetched: put that under $defs"


def parse(text: str) -> Any:
    """Without NaN and infinity, which are not JSON."""

    def number(digits: str) -> float:
        if not math.isfinite(value := float(digits)):
            raise ValueError(f"{digits[:40]} is no finite number")
        return value

    return json.loads(text, parse_constant=number, parse_float=number)


def validator_of(schema: Any, keywords: dict[str, Any]) -> Any:
    """With our own functions for those keywords. A $schema that it met would take them away again."""
    draft, plain = draft_of(schema), {name: value for name, value in schema.items() if name != "$schema"}
    kind = jsonschema.validators.extend(draft, keywords)
    return kind(plain, registry=referencing.Registry(), format_checker=draft.FORMAT_CHECKER)


def draft_of(schema: Any) -> Any:
    named = schema.get("$schema", "").replace("https://json-schema.org/draft-", "http://json-schema.org/draft-")
    return jsonschema.validators.validator_for({"$schema": named}, default=jsonschema.Draft202012Validator)


def _check_root(schema: dict[str, Any]) -> None:
    level, root = list[Any]([schema]), Part(schema, "#", None)
    for _ in range(MOST_DEPTH):
        inside = (each for own in level for each in (own.values() if isinstance(own, dict) else own))
        level = [each for each in inside if isinstance(each, dict | list)]
    if level:
        refuse(root, f"is nested over {MOST_DEPTH} deep, which is the limit. Move parts of it to $defs")
    if not isinstance(draft := schema.get("$schema", ""), str) or "draft-03" in draft:
        refuse(root, 'names no draft from 4 on in "$schema". Write it for one of those')
    for name in ("json_schema", "schema", "function", "parameters", "input_schema"):
        if isinstance(schema.get(name), dict) and not schema.keys() & {"properties", "$ref"}:
            refuse(root, f'is wrapped as in a request or a tool. Give the schema that is under "{name}"')


def _emptied(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Its keywords, with the schemas that they hold left blank."""

    def blank(value: Any) -> Any:
        return {} if isinstance(value, dict | bool) else value

    for name, value in schema.items():
        if name in _HOLD_A_LIST and isinstance(value, list):
            yield name, list(map(blank, value))[:1]
        elif name in (*_HOLD_NAMED, "$defs", "definitions") and isinstance(value, dict):
            yield name, {}
        else:
            yield name, blank(value) if name in _HOLD_ONE else value


def _crossed(factors: Sequence[Sequence[Branch]], parts: Branch) -> list[Branch]:
    found = list(itertools.islice(itertools.product(*factors), MOST_BRANCHES + 1))
    if len(found) > MOST_BRANCHES:
        refuse(parts[0], f"has over {MOST_BRANCHES:,} alternatives for one value, which is the limit. Make it simpler")
    return [[part for branch in each for part in branch] for each in found]
