"""What the tests of the reply parser share."""

from itertools import pairwise

from legato.engine.structured.schema import Schema
from legato.engine.thinking import Thinking
from legato.server.parsing.parameters import Parameters
from legato.server.parsing.parser import Parsed, ReplyParser
from legato.server.parsing.tool_formats import BARE_LIST, TOOL_FORMATS

FORMATS = TOOL_FORMATS | {"bare_list": BARE_LIST, None: None}
MAYBE, BEGUN = Thinking(), Thinking(begun=True)


def tools_of(**schemas):
    return {name: Parameters(Schema(schema)) for name, schema in schemas.items()}


STRING = {"type": "string"}
TOOLS = tools_of(
    f={"properties": {"a": STRING, "b": STRING, "count": {"type": "integer"}, "items": {"type": "array"}}},
    g={},
)


def parse_pieces(pieces, name, thinking=MAYBE, tools=TOOLS, **options):
    parser = ReplyParser(thinking, FORMATS[name], tools, **options)
    parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
    return Parsed(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [call for part in parts for call in part.calls],
    )


def parse(text, name, thinking=MAYBE, tools=TOOLS, cuts=(), **options):
    """The result, which must be the same whole, by characters and at `cuts`."""
    whole = ReplyParser(thinking, FORMATS[name], tools, **options).feed(text, last=True)
    edges = [0, *sorted(cuts), None]
    for pieces in text, [text[start:end] for start, end in pairwise(edges)]:
        assert parse_pieces(pieces, name, thinking, tools, **options) == whole
    return whole
