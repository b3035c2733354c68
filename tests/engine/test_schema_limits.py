"""No schema or grammar crashes or stalls the process. Those that could are compiled in a capped one."""

import itertools
import json
import subprocess
import sys
import time

import pytest
from toy_text import write_model

from legato import InputError, SamplingParams, SchemaMissError, StructuredOutputsParams
from legato.engine.structured import grammar, sandbox, schema
from legato.engine.structured.schema import Schema

COMPILE_EACH = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
from transformers import AutoTokenizer
from legato import InputError, StructuredOutputsParams
from legato.engine.structured.grammar import GrammarCompiler
from legato.engine.prompts.tokenizer import Tokenizer

tokenizer = Tokenizer(AutoTokenizer.from_pretrained(sys.argv[1]))
compiler = GrammarCompiler(tokenizer, tokenizer.id_limit, tokenizer.end_tokens)
for form, start in json.load(sys.stdin):
    try:
        grammar = compiler.compile(StructuredOutputsParams(**form)).copy()
        for token in tokenizer.encode(start, add_special_tokens=False):
            grammar.mask()
            grammar.consume(token)
        print(grammar.error or "it works", flush=True)
    except InputError as error:
        print(error, flush=True)
"""


def array(items):
    return {"type": "array", "items": items}


def chain(length, link=array):
    references = [{"$ref": f"#/$defs/{index}"} for index in range(length)]
    return references[0] | {"$defs": dict(enumerate([*map(link, references[1:]), {"type": "object"}]))}


def wide(count, required=False):
    properties = {f"p{index}": {"type": "boolean"} for index in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def nested(levels):
    return array(nested(levels - 1)) if levels > 1 else {}


def lark_chain(name, length):
    rules = (f'{name}{index}: "a" {name}{index + 1}' for index in range(length))
    return "\n".join([f"start: {name}0", *rules, f'{name}{length}: "b"'])


def tools(count):
    names = " | ".join(f'"t{index}" tool{index}' for index in range(count))
    return "\n".join(
        [f"start: {names}", *(f"tool{index}: {Schema(wide(5)).lark()}" for index in range(count))]
    )


def twice(part):
    return {"properties": {"a": part | {"type": "object"}, "b": part | {"type": "object"}}}


def cases():
    """A schema or a grammar, the start of a reply, and what must come of them."""
    works, too_deep = "it works", "too deep a recursion"
    shortcuts = {"anyOf": [{"$ref": f"#/$defs/{index}"} for index in range(0, 3000, 100)]}
    return [
        (chain(256), "[[[", works),
        (chain(257), "", "references, of at most 256"),
        (chain(1500), "", "references, of at most 256"),
        (chain(3000) | shortcuts, "", too_deep),
        (chain(30, twice), "", "it takes more than"),
        (chain(99, lambda part: {"type": "object", "anyOf": [part, part]}), "", "schema too large"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "", "leads back to itself"),
        ({"$ref": "other.json"}, "", "nothing is ever fetched"),
        (wide(6000), '{"p5999":true,"p7":false}', works),
        (wide(6000, required=True), '{"p0":true,', works),
        (wide(6001), "", "more than 6,000 properties"),
        (wide(8000), "", "more than 6,000 properties"),
        (wide(400), '{"p0":true,"p399":true}', works),
        (nested(100), "[[[", works),
        (nested(101), "", "more than 100 levels"),
        ({"const": "a" * (2**20 - 12)}, '"aaa', works),
        ({"const": "a" * (2**20 - 11)}, "", "more than 1,048,576 characters"),
        ({"not": {"anyOf": [False] * 49_998}}, "1", works),
        ({"not": {"anyOf": [False] * 49_999}}, "", "more than 50,000 subschemas"),
        ({"type": "string", "enum": [f"v{index}" for index in range(10_000)]}, '"v9999"', works),
        ({"type": "string", "pattern": "^a{1000000000}$"}, '"aaa', works),
        ({"type": "array", "minItems": 10**9}, "[1,1", works),
        ({"type": "integer", "minimum": -(2**63)}, "-1", works),
        ({"type": "string", "pattern": "(" * 5000 + ")" * 5000}, "", "regex parse error"),
        (lark_chain("rule", 300), "aaa", works),
        (lark_chain("rule", 20_000), "", too_deep),
        (lark_chain("TERMINAL", 20_000), "", too_deep),
        (f"start: %json {json.dumps(chain(3000))}", "", too_deep),
        (tools(512), 't511{"p4":true}', works),
        ('start: "a"'.ljust(2**21), "a", works),
        ('start: "a"'.ljust(2**21 + 1), "", "of at most 2,097,152"),
    ]


def test_each_limit_is_tried_at_it_and_past_it(tmp_path):
    each = cases()
    forms = [({"grammar" if isinstance(form, str) else "json": form}, start) for form, start, _ in each]
    command = [sys.executable, "-c", COMPILE_EACH, write_model(tmp_path)]
    child = subprocess.run(command, input=json.dumps(forms), capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    outcomes = enumerate(zip(child.stdout.splitlines(), each, strict=True))
    assert [(index, line) for index, (line, (*_, expected)) in outcomes if expected not in line] == []


@pytest.mark.parametrize(
    ("definition", "value"),
    [({"pattern": "^(a+)+$"}, "a" * 40 + "b"), (chain(60, lambda part: {"allOf": [part, part]}), {})],
)
def test_an_endless_check_is_a_miss_and_the_next_one_works(monkeypatch, definition, value):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "_CHECK_SECONDS", 0.2)
        with pytest.raises(SchemaMissError, match="cannot be checked"):
            Schema(definition).check(value)
    Schema({"uniqueItems": True}).check([{"a": index} for index in range(20_000)])


def test_the_sandbox_caps_memory_and_stays_light():
    with pytest.raises(sandbox.TooCostlyError, match="1 GiB"):
        sandbox.run(10, bytearray, sandbox.MAX_BYTES)
    Schema({}).check(1)
    assert not sandbox.run(10, eval, "{'numpy', 'torch'} & __import__('sys').modules.keys()")


def test_unions_that_multiply_allow_every_type():
    assert len(Schema(chain(60, lambda part: {"anyOf": [part, part]})).types()) == 6


def test_parts_cannot_repeat_a_definition_without_end():
    shared = {"$defs": {"a": {"const": "a" * 2**19}}}
    parts = Schema(shared | {"properties": {name: {"$ref": "#/$defs/a"} for name in "abcdefgh"}}).properties()
    with pytest.raises(InputError, match="once its references are written out"):
        [part.lark() for part in parts.values()]


def test_a_grammar_whose_masks_are_slow_ends_its_request(scripted, monkeypatch):
    llm, backend = scripted()
    (letter,) = llm.get_tokenizer().encode("x", add_special_tokens=False)
    backend.next_token = lambda history: letter
    params = SamplingParams(max_tokens=50, structured_outputs=StructuredOutputsParams(grammar="start: /x+/"))
    assert llm.generate("Hello", params)[0].outputs[0].text == "x" * 50
    monkeypatch.setattr(time, "thread_time", itertools.count(step=grammar._SECONDS_PER_TOKEN).__next__)
    with pytest.raises(InputError, match="ms a token"):
        llm.generate("Hello", params)
