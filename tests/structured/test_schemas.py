import datetime
import enum
import ipaddress
import json
import random
import re
import socket
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from lora_kit import LoraKitError
from lora_kit_structured import compiled as compiling
from lora_kit_structured.settings import StructureSettings
from structured.schema_examples import SCALARS, compiled, random_schema, random_text, start_of, takes
from support import shared

LABELS = ".".join(["a" * 32] * 3) + ".b"  # 100 characters


class Colour(enum.Enum):
    RED, GREEN = "red", "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1, max_length=12)
    id: uuid.UUID
    page: Annotated[str, pydantic.Field(max_length=2083, json_schema_extra={"format": "uri"})] = (
        "https://a.example/b?c=d"
    )
    born: datetime.date | None
    seen: datetime.datetime | None = None
    waits: datetime.timedelta | None = None
    address: ipaddress.IPv4Address | ipaddress.IPv6Address | None = None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[float, Colour] | None = None
    shares: dict[Colour, Annotated[float, pydantic.Field(gt=0, lt=1)]] = {}


@pytest.mark.parametrize("seed", range(4))
def test_every_text_of_a_grammar_is_valid_and_its_ending_is_consistent(seed):
    rng = random.Random(seed)
    for _ in range(40):
        start = start_of(schema := random_schema(rng, 3), rng.random() < 0.3)
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for text in (random_text(start, rng) for _ in range(5)):
            validator.validate(json.loads(text))
            state = start.read(text.encode()[: rng.randrange(len(text.encode()))])
            assert not state.ending or state.step(state.ending[0]).ending == state.ending[1:]


def test_a_pydantic_class_reads_every_text_of_its_grammar():
    start, rng = start_of(json.loads(StructureSettings(schema=Owner).json_schema)), random.Random(0)
    assert len({Owner.model_validate_json(random_text(start, rng)).name for _ in range(100)}) > 5
    pet, shares = {"kind": "dog", "friends": [{"kind": "dog", "friends": [{"kind": "dog"}]}]}, {"grün": 0.25}
    owner = Owner(
        name='Zoë "Z" 😀', id=uuid.UUID(int=5), born="2000-02-29", pet=pet, shares=shares, place=(-1e-7, "red")
    )
    assert takes(start, owner.model_dump_json()) and takes(start, owner.model_dump_json(indent=2))


@pytest.mark.parametrize(
    "style",
    [
        *({}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}, {"ensure_ascii": False}),
        *({"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"sort_keys": True}),
    ],
)
def test_the_spacing_escapes_and_order_of_keys_are_the_models(style):
    value = {"z": "é😀\n\\", "名": "緑", "a": [1, {"b": [2.5e-8, None, {}]}, []]}
    schema = {"properties": {"a": {"type": "array"}, "名": {"enum": ["緑"]}, "z": {"maxLength": 4}}, "required": ["a"]}
    assert takes(start_of(schema), json.dumps(value, **style))
    assert not takes(start_of(schema, True), json.dumps(value, **style))
    assert takes(start_of(schema, True), json.dumps(dict(reversed(value.items())), **style | {"sort_keys": False}))


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_is_taken_exactly_if_it_is_valid(kind):
    rng, bounds = random.Random(0), [-120, -7.25, -1, -0.05, 0, 0.1, 0.5, 3, 9.99, 10, 105]
    texts = [str(each) for each in range(-130, 130)]
    texts += [str(Decimal(str(each)) + Decimal(step)) for each in bounds for step in ("0.0", "0.001", "-0.001", "0.25")]
    for _ in range(60):
        names = rng.choice(["minimum", "exclusiveMinimum", "x-"]), rng.choice(["maximum", "exclusiveMaximum", "x-y"])
        schema = dict(zip(names, sorted(rng.sample(bounds, 2)), strict=True), type=kind)
        schema |= rng.choice([{}, {}, {"multipleOf": 3}, {"multipleOf": 0.25}])
        usual, validator = (
            [each for each in texts if kind == "number" or "." not in each],
            jsonschema.Draft7Validator(schema),
        )
        valid = [each for each in usual if validator.is_valid(json.loads(each))]
        start = compiled(schema).grammar and start_of(schema)
        assert [each for each in usual if start and takes(start, each)] == valid, schema


@pytest.mark.parametrize(
    ("schema", "taken", "refused"),
    [
        ({"exclusiveMaximum": 1}, ["0.9999"], ["0.99999999999999999999", "1"]),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"type": "string"}, [r'"\ud83d\ude00"'], [r'"\ud83d"', '"\n"', r'"\x"']),
        ({"format": "date", "type": "string"}, ['"2024-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"2024-04-31"']),
        ({"pattern": "^x.{1,200}$"}, ['"xxx"'], ['"x"']),
        ({"pattern": "|".join(f"{letter}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")}, ['"-kk-"'], ['"ka"']),
        (
            {"format": "hostname", "maxLength": 100},
            [json.dumps("a." * 4 + "b"), json.dumps(LABELS)],
            [json.dumps(LABELS + "a")],
        ),
        ({"$schema": "https://json-schema.org/draft-07/schema#", "items": [{"type": "null"}]}, ["[null,1]"], ["[1]"]),
        ("<think>.*</think>b", ["<think>a</think>b"], ["<think> </think>b"]),
        ({"pattern": "^a|b$"}, ['"ax"', '"xb"'], ['"xa"', '"bx"']),
        ({"properties": {"a": {}}}, ["{}", '{"a":1}'], ['{"b":1}', '{"a":1,"a":1}']),
        (
            {"properties": {"a": {"type": "null"}}, "additionalProperties": True},
            ['{"ab":1,"a":null}'],
            ['{"a":1}', r'{"\u0061":1}'],
        ),
        ({"patternProperties": {"^x": {"type": "null"}}}, ['{"xy":null}'], ['{"xy":1}', '{"y":1}']),
        ({"type": "object", "minProperties": 1, "maxProperties": 2}, ['{"a":1,"b":1}'], ["{}", '{"a":1,"b":1,"c":1}']),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, ['{"b":1,"a":1}'], ['{"c":1}']),
        (
            {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a":1}', '{"b":1}'],
            ["{}", '{"a":1,"b":1}'],
        ),
        ({"enum": [1, 2, 3, "x"], "not": {"const": 2}, "type": "integer"}, ["1", "3"], ["2", '"x"']),
        ({"type": "object"}, ['{"a":' * 40 + "[]" + "}" * 40], ["[]", "{,}"]),
    ],
)
def test_keywords(schema, taken, refused):
    start = start_of(schema)
    assert [text for text in taken + refused if takes(start, text)] == taken


@pytest.mark.parametrize(
    "pattern",
    [
        r"a|ab|",
        r"^(?i:ß|k)\W\S\D$",
        r"[^\w\d]{1,2}[][&&-]",
        r"(?x) a {2} \. # note",
        r"\w\s.{,2}?",
        r"a{|\<\}",
        r"(?a)\W",
    ],
)
@pytest.mark.filterwarnings("ignore:Possible")
def test_a_pattern_means_what_it_does_to_python(pattern):
    start, rng = start_of(pattern), random.Random(0)
    assert all(re.fullmatch(pattern, random_text(start, rng)) for _ in range(200))
    for text in ("".join(rng.choices("ab é&]{<}.K", k=rng.randint(0, 4))) for _ in range(3000)):
        assert takes(start, text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"multipleOf": 0.01}}, "if": {}},
            r"if \(at #\), multipleOf \(at #/properties/b\), uniqueItems \(at #/properties/a\).*--ignore-keywords",
        ),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf is enforced where"),
        ({"oneOf": [{"type": "string"}, {"enum": [""]}]}, r"oneOf \(at #/oneOf/1\)"),
        ({"type": "boolean", "not": {"const": True}}, r"not \(at #/not\)"),
        ({"oneOf": [{"const": "auto"}, {"type": "string"}]}, r"oneOf \(at #/oneOf/0\)"),
        ({"properties": {"a": {}}, "dependencies": {"a": ["b"]}}, r"dependencies \(at #\)"),
        ({"enum": ["a"], "pattern": "("}, "not in Python's syntax"),
        ({"patternProperties": {"(": {}}}, "not in Python's syntax"),
        ("<think></think>b", "empty block of reasoning"),
        ({"type": "string", "not": {"pattern": "a"}}, r"not \(at #/not\)"),
        ({"properties": {"a": {"type": "text"}}}, r"not valid: .*See #/properties/a/type"),
        ({"properties": {"a": {"pattern": "(?=a)b"}}}, r"look-around.*See #/properties/a"),
        ({"items": [{}]}, "older draft"),
        ({"$ref": "#"}, "refers to itself"),
        ({"$ref": "#/$defs/gone"}, "not in it"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "No answer fits"),
        ({"type": "integer", "minimum": 0.1, "maximum": 0.9}, "No answer fits"),
        ({"name": "f", "strict": True, "schema": {"type": "object"}}, 'under "schema"'),
        ({"type": "array", "minItems": 10**9}, "over 16,384 bytes"),
        ({"items": {"items": {"minItems": 200}, "minItems": 200}, "minItems": 200}, "over 16,384 bytes"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 11}, "over 1,024 alternatives"),
        ({"properties": {str(number): {} for number in range(1025)}}, "over 1,024 keys"),
        (json.loads('{"items":' * 70 + "{}" + "}" * 70), "over 64 deep"),
        ("(a", "not a regular expression"),
        (r"(a)\1", "reference to a group"),
        ("[ab]*a[ab]{15}", "over 20,000 states"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, message):
    grammar, said, _ = compiled(schema)
    assert grammar is None and re.search(message, said), said


def test_keywords_that_no_validator_enforces_are_named_and_others_can_be_waived():
    schema = {
        "items": {"type": "string", "maxlength": 3, "format": "phone", "title": "x", "x-own": 1},
        "uniqueItems": True,
    }
    grammar, warning, _ = compiled(schema, False, ("uniqueItems",))
    assert grammar and re.findall(r"(\w+) \(at #/items\)", warning) == ["phone", "maxlength"]


def test_oneof_and_not_are_never_broken():
    rng, kinds = random.Random(0), [*SCALARS, {"const": True}, {"enum": ["", 0]}, {"required": ["a"]}, {"type": "null"}]
    accepted = 0
    for _ in range(300):
        first, second = rng.sample(kinds, 2)
        schema = rng.choice([{"oneOf": [first, second]}, first | {"not": second}])
        schema = rng.choice([schema, {"properties": {"a": schema}, "required": ["a"]}])
        for _ in range(8 if (start := compiled(schema).grammar and start_of(schema)) else 0):
            assert StructureSettings(schema=schema).accepts(text := random_text(start, rng)), (schema, text)
        accepted += bool(start)
    assert accepted > 150


def test_what_is_only_checked_need_not_be_enforceable_and_is_checked_in_time():
    unique = StructureSettings(schema=set[int], enforce=False)
    assert [unique.accepts(each) for each in ("[1, 2]", "[1, 1]", "[1")] == [True, False, False]
    assert StructureSettings(regex="(?!b)(a+)+b{50}|a{40}", enforce=False).accepts("a" * 40)
    for options in ({"schema": {"items": {"type": "text"}}}, {"regex": "("}):
        with pytest.raises(LoraKitError, match="Fix it"):
            StructureSettings(**options, enforce=False)


def test_no_schema_is_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.json"
        for schema in ({"$ref": address}, {"$ref": other.as_uri()}, {"enum": [[1]], "contains": {"$ref": address}}):
            assert "Nothing is fetched" in compiled(schema).message
        assert compiled({"$schema": address, "$id": address, "$ref": "a.json#/$defs/a", "$defs": {"a": {}}}).grammar
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "options", [{"regex": "[ab]*a[ab]{40}"}, {"schema": {"enum": ["a" * 60 + "!"], "pattern": "^(a+)+$"}}]
)
def test_compiling_is_cut_off_at_its_limits(options, apart):
    with pytest.raises(LoraKitError, match=r"over 1\.5 seconds or 512 MiB"):
        StructureSettings(**options)


def test_a_schema_is_compiled_once_however_it_is_given(tmp_path, apart):
    (path := tmp_path / "cat.json").write_text(json.dumps(Cat.model_json_schema(), indent=2), "utf-16")
    before = compiling.compile_apart.cache_info().misses
    grammars = {
        StructureSettings(schema=each).compiled().grammar for each in (Cat, Cat.model_json_schema(), path, str(path))
    }
    assert len(grammars) == 1 == compiling.compile_apart.cache_info().misses - before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "gone.json"}, "Cannot read the schema in gone.json: No such file"),
        ({"schema": "{'type': 'object'}"}, "is not JSON"),
        ({"schema": '{"maximum": 1e400}'}, "1e400 is no finite number"),
        ({"schema": [1]}, "give a JSON schema that is an object"),
        ({"schema": socket.socket}, "does not make a JSON schema"),
        ({"schema": {"description": "x" * 2**20}}, "over the limit of 1,048,576 characters"),
        ({"choices": "yes"}, "two or more"),
        ({"choices": "a, a"}, "none twice"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(LoraKitError, match=message):
        StructureSettings(**options)


def test_the_tools_of_the_glaive_rows_compile():
    rows = json.loads(shared("data/glaive_toolcall_en_demo.json").read_text())
    schemas = {json.dumps(tool["parameters"]) for row in rows for tool in json.loads(row["tools"] or "[]")}
    assert sum(bool(compiled(json.loads(each)).grammar) for each in schemas) >= 0.95 * len(schemas) > 50
