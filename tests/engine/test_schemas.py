"""What a schema's grammar lets through, compared with jsonschema, and what the final check adds."""

import collections
import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field
from toy_text import EOS, write_model
from transformers import AutoTokenizer

from legato import InputError, SamplingParams, SchemaMissError, StructuredOutputsParams
from legato.engine.prompts.tokenizer import Tokenizer
from legato.engine.structured.grammar import GrammarCompiler
from legato.engine.structured.schema import Schema


class Writer:
    """Stands in for a model: it writes a given text, or picks at random under the masks."""

    def __init__(self, folder):
        inner = AutoTokenizer.from_pretrained(folder)
        inner.add_tokens(["<tool_call>", "[CALL]"])
        self.tokenizer = Tokenizer(inner)
        self.compiler = GrammarCompiler(self.tokenizer, len(inner), [EOS])
        self.spellings = [self.tokenizer.token_bytes(token) for token in range(len(inner))]

    def compile(self, schema):
        return self.compiler.compile(StructuredOutputsParams(json=json.dumps(schema)))

    def allowed(self, grammar):
        bits = int.from_bytes(grammar.mask().numpy().tobytes(), "little")
        assert grammar.error is None
        return [token for token in range(len(self.spellings)) if bits >> token & 1]

    def can_write(self, grammar, text):
        grammar = grammar.copy()
        for byte in text.encode():
            if (token := self.spellings.index(bytes([byte]))) not in self.allowed(grammar):
                return False
            grammar.consume(token)
        return EOS in self.allowed(grammar)

    def ramble(self, grammar, rng):
        """None if the reply does not end soon."""
        grammar, text = grammar.copy(), b""
        for _ in range(150):
            allowed = self.allowed(grammar)
            closers = [token for token in allowed if self.spellings[token] in b'"]},']
            if (token := rng.choice(closers if closers and rng.random() < 0.4 else allowed)) == EOS:
                return text.decode()
            grammar.consume(token)
            text += self.spellings[token]
        return None

    def replies(self, grammar, count, seed=0):
        rng = random.Random(seed)
        return [text for _ in range(count) if (text := self.ramble(grammar, rng)) is not None]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return Writer(write_model(tmp_path_factory.mktemp("toy")))


BOUNDS = [-100, -2.5, -1, -0.5, -0.001, 0, 0.001, 0.25, 0.5, 1, 1.5, 7, 7.75, 100]
NAMES = ["a", "b", "$ref", "</s>", 'q"', "é"]
VALUES = [None, True, 0, 1, -2.5, "", "a", "<end>", [1], {"$id": "k"}]


def some(rng, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.5}


def generate(rng, depth, loose):
    """A schema. Unless it is `loose`, a grammar can hold all its rules."""

    def part():
        return generate(rng, depth - 1, loose)

    match rng.choice("nnise" + ("aaoooudr" + "x" * 12 * loose) * (depth > 0)):
        case "n" | "i" as kind:
            low, high = sorted(rng.sample(BOUNDS, 2))
            ends = {rng.choice(["minimum", "exclusiveMinimum"]): low}
            ends |= {rng.choice(["maximum", "exclusiveMaximum"]): high}
            step = {"multipleOf": rng.choice([0.25, 0.5, 2, 2.5, 3])} if rng.random() < 0.2 else {}
            return (
                {"type": "number" if kind == "n" else "integer"}
                | some(rng, **ends)
                | some(rng, **ends)
                | step
            )
        case "s":
            pattern = rng.choice(["^[a-c]+$", r"^\d-?\w*$", "^(?=.*1)[1a]+$", "^(<s>|é)$", r"^\S?$"])
            return {"type": "string"} | some(rng, minLength=1, maxLength=rng.randint(1, 4), pattern=pattern)
        case "e":
            return rng.choice([{"enum": rng.sample(VALUES, 3)}, {"const": rng.choice(VALUES)}])
        case "a":
            return {"type": "array", "items": part()} | some(
                rng, prefixItems=[part()], minItems=1, maxItems=2
            )
        case "o":
            properties = {name: part() for name in rng.sample(NAMES, 2)}
            more = some(rng, required=rng.sample(NAMES, 1), additionalProperties=rng.choice([False, part()]))
            return {"type": "object", "properties": properties} | more
        case "u":
            return {"anyOf": [part(), part()]}
        case "d":
            names = rng.choice([{"enum": NAMES[:3]}, {"pattern": "^k[0-9]$"}, {"maxLength": 2}])
            return {"type": "object", "propertyNames": names, "additionalProperties": part()}
        case "r":
            return {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
    rules = {"not": part(), "if": part(), "then": part(), "contains": part(), "uniqueItems": True}
    rules |= {"minProperties": 2, "dependentRequired": {"a": ["b"]}, "unevaluatedProperties": False}
    return {rng.choice(["oneOf", "allOf"]): [part(), part()]} | some(rng, **some(rng, **rules))


def compare(writer, seeds, loose):
    verdicts = collections.Counter()
    for seed in seeds:
        schema = generate(random.Random(seed), 2, loose)
        try:
            grammar = writer.compile(schema)
        except InputError as error:
            verdicts[
                "impossible" if "nsatisfiable" in str(error) or "circular" in str(error) else str(error)
            ] += 1
            continue
        for text in writer.replies(grammar, 4, seed):
            valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
            assert valid or loose, (schema, text)
            assert passes(grammar, text) == valid, (schema, text)
            verdicts[valid] += 1
    return verdicts


def passes(grammar, text):
    try:
        grammar.check(text)
    except SchemaMissError:
        return False
    return True


def test_the_masks_alone_keep_the_rules_that_a_grammar_can_hold(writer):
    verdicts = compare(writer, range(100), loose=False)
    assert verdicts.keys() <= {True, "impossible"}
    assert verdicts[True] > 250


def test_the_final_check_agrees_with_jsonschema_on_the_other_rules(writer):
    verdicts = compare(writer, range(130), loose=True)
    assert verdicts.keys() <= {True, False, "impossible"}
    assert min(verdicts[True], verdicts[False]) > 20


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.001"], ["0", "0.0", "0.51"]),
        ({"exclusiveMinimum": 7, "exclusiveMaximum": 7.5}, ["7.1"], ["7", "7.0", "7.5"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5"], ["0", "-0"]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, ["0.1"], ["0"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64}, [str(-(2**62))], [str(2**65)]),
        ({"minimum": -1.7e308, "maximum": 1.7e308}, ["6e23"], []),
        ({"multipleOf": 0.01}, ["19.99"], ["0.001"]),
        ({"multipleOf": 0.07}, ["0.14"], ["0.15"]),
        ({"maxLength": 2**53, "minLength": 1.0}, ['"a"'], ['""']),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[1]"], ["[2]", "[1,1]"]),
        ({"format": "uuid4"}, [f'"{uuid.UUID(int=1, version=4)}"'], [f'"{uuid.UUID(int=1, version=1)}"']),
        ({"pattern": r"^[\w-.]+[^]\u{41}$"}, ['"a-.\\nA"'], ['"/xA"']),
        ({"pattern": r"^{[[\]][^]]}$"}, ['"{[a}"'], ['"{[]}"']),
        ({"pattern": r"^\p{L}[[:digit:]]$"}, ['"é1"'], ['"11"']),
        ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{3,}$"}, ['"aB1"'], ['"ab1"', '"aBc"']),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ['"-1.5"'], ['""', '"-."']),
        ({"propertyNames": {"format": "uuid"}}, [f'{{"{uuid.UUID(int=1, version=4)}":1}}'], ['{"a":1}']),
        ({"properties": {"a": {"not": {}}}}, ["{}"], ['{"a":1}']),
        ({"const": {"$id": "k", "$ref": "#/x"}}, ['{"$id":"k","$ref":"#/x"}'], ["{}"]),
        ({"$ref": "#b", "$defs": {"x": {"$anchor": "b", "const": 1}}}, ["1"], ["2"]),
        ({"$ref": "#b", "definitions": {"x": {"id": "#b", "const": 1}}}, ["1"], ["2"]),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"const": 1}}}, ["1"], ["2"]),
        (
            {"$id": "x:/a/", "$ref": "x:/b", "$defs": {"x": {"$id": "x:/b", "items": {"$ref": "#"}}}},
            ["[[]]"],
            [],
        ),
    ],
)
def test_a_rule_holds_in_a_schema_and_inside_a_lark_grammar(writer, schema, good, bad):
    inside = writer.compiler.compile(
        StructuredOutputsParams(grammar=f'start: "=" x\nx: {Schema(schema).lark()}')
    )
    for grammar, prefix in (writer.compile(schema), ""), (inside, "="):
        assert [text for text in good + bad if writer.can_write(grammar, prefix + text)] == good
        assert all(passes(grammar, text) for text in good)


@pytest.mark.parametrize("name", ["</s>", "<end>", "<tool_call>", "[CALL]"])
def test_text_that_spells_a_special_token_stays_text(writer, name):
    keyed = {"type": "object", "properties": {name: {"enum": [f"a{name}b"]}}, "required": [name]}
    for schema, value in [
        ({"const": name}, name),
        ({"type": "string", "pattern": "^" + name.replace("[", r"\[") + "$"}, name),
        (keyed | {"additionalProperties": False}, {name: f"a{name}b"}),
    ]:
        assert [json.loads(text) for text in writer.replies(writer.compile(schema), 3)] == [value] * 3


def test_a_lark_grammar_still_names_special_tokens(writer):
    grammar = writer.compiler.compile(StructuredOutputsParams(grammar="start: <tool_call> | <[3]>"))
    assert writer.allowed(grammar) == writer.tokenizer.inner.convert_tokens_to_ids(["<end>", "<tool_call>"])


class Color(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Fork(BaseModel, extra="forbid"):
    kind: Literal["fork"] = "fork"
    child: "Annotated[Leaf | Fork, Field(discriminator='kind')] | None" = None


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[set[str], Field(max_length=1)],
        pathlib.Path,
        pydantic.UUID4,
        pydantic.SecretStr,
        decimal.Decimal | None,
        datetime.time,
        tuple[int, Color],
        dict[Color, bool],
        Annotated[dict[Color, bool], Field(min_length=1)],
        list[Annotated[Leaf | Fork, Field(discriminator="kind")]],
        Fork,
    ],
)
def test_the_replies_to_what_pydantic_writes_validate(writer, annotation):
    schema = pydantic.TypeAdapter(annotation).json_schema()
    grammar = writer.compile(schema)
    replies = writer.replies(grammar, 8)
    assert replies
    for text in replies:
        jsonschema.validate(json.loads(text), schema)
        grammar.check(text)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "rule"),
    [
        (
            {"anyOf": [{"type": "array", "uniqueItems": True}, {"type": "null"}]},
            [1, True],
            [1, 1.0],
            "uniqueItems",
        ),
        ({"oneOf": [{"type": "integer"}, {"minimum": 5}]}, 1, 6, "oneOf"),
        ({"not": {"const": 1}}, 2, 1, "not"),
        ({"contains": {"const": 1}}, [1], [2], "contains"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "required"),
        ({"pattern": r"^(?!\.)(\w)\1\b"}, "aa", "ab", "pattern"),
    ],
)
def test_a_miss_names_the_rule_and_the_path(writer, schema, good, bad, rule):
    grammar = writer.compile({"properties": {"x": schema}})
    assert writer.can_write(grammar, json.dumps({"x": good}))
    grammar.check(json.dumps({"x": good}))
    with pytest.raises(SchemaMissError, match=rf"rule {rule} at \$\.x: "):
        grammar.check(json.dumps({"x": bad}))


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "string"}}}, {"string"}),
        ({"anyOf": [{"type": "number"}, {"enum": [None, 1]}]}, {"number", "null"}),
        ({"allOf": [{"type": "number"}, {"type": ["integer", "string"]}]}, {"integer"}),
        ({"oneOf": [{"$ref": "#"}, {"const": [1]}]}, {"array"}),
        ({"type": "str"}, {"null", "boolean", "number", "string", "array", "object"}),
    ],
)
def test_types_follow_the_whole_schema(schema, types):
    assert Schema(schema).types() == types


def test_properties_are_gathered_through_references_and_unions():
    base = {"properties": {"a": {"$ref": "#/$defs/text"}}, "required": ["a"]}
    options = [
        {"properties": {"b": {"const": value}}, "required": [name]} for value, name in [(1, "b"), (None, "c")]
    ]
    schema = Schema({"allOf": [base], "anyOf": options, "$defs": {"text": {"type": "string"}}})
    assert {name: part.types() for name, part in schema.properties().items()} == {
        "a": {"string"},
        "b": {"integer", "null"},
    }
    assert schema.required == {"a"}
    with pytest.raises(SchemaMissError, match="1 is not"):
        schema.properties()["a"].check(1)


@pytest.mark.parametrize(("name", "time"), [("date", ""), ("date-time", "T00:00:00Z")])
def test_a_date_must_be_a_day_of_the_calendar(name, time):
    schema = Schema({"type": "string", "format": name})
    schema.check(f"2024-02-29{time}")
    for day in "2023-02-29", "0000-01-01":
        with pytest.raises(SchemaMissError, match="format"):
            schema.check(day + time)


def test_any_object_that_a_stop_string_cuts_short_is_a_miss(scripted):
    llm, backend = scripted()
    backend.next_token = lambda history: llm.get_tokenizer().convert_tokens_to_ids("{")
    params = SamplingParams(stop="{", structured_outputs=StructuredOutputsParams(json_object=True))
    with pytest.raises(SchemaMissError, match="not JSON"):
        llm.generate("a", params)
