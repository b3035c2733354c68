"""Grammars, in llguidance's Lark, that hold a model's calls to their schemas in its own format.

llguidance's lexer is greedy and never goes back. Free text therefore ends only at an added token, or where a
`[lazy]` rule matches, which is as early as it can.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from legato.engine.structured.schema import Schema
from legato.server.chat.lark import Rules, literal
from legato.server.chat.xml_grammar import xml_arguments
from legato.server.parsing.tool_formats import ToolFormat


class _Syntax(NamedTuple):
    """A format, in Lark. The rule `call` has a tool's name and arguments, and all up to the call's end."""

    # In text, calls are `opener lead call tail`. The lead tells a call from a mention of the opener.
    lead: str = '"{"'
    tail: str = ""
    # Forced calls are `before one (between one)* after`.
    before: str = ""
    one: str = '"{" call'
    between: str = "GAP?"
    after: str = ""
    key: str = "arguments"


_LIST = _Syntax('"[" SPACE "{"', '(GAP? "," GAP? "{" call)* GAP? "]"', between="COMMA", after='"]"')
_SYNTAXES = {
    "hermes": _Syntax(one='opener GAP? "{" call GAP? closer'),
    "qwen3_xml": _Syntax("", one='opener GAP? "<function=" call GAP? closer | "<function=" call'),
    "llama3_json": _Syntax(tail="bare*", before="opener?", between="/; ?/", key="parameters"),
    "granite": _LIST._replace(before='opener? "["'),
    "mistral": _Syntax("", one="opener call"),
    "mistral_list": _LIST._replace(before='opener " "? "["'),
    "bare_list": _LIST._replace(before='"["'),
}
_TERMINALS = r"""
TEXT: /(?s:.*)/
PROSE: /(?s:.*[^`]|.*[^\s(`]`+)?/  // does not end by opening a span of code
LINE: (TEXT "\n")? /[ \t>*+\-0-9.)]*/  // ends where a fence may stand
SPACE: /\s*/
GAP: /[ \n]{1,2}/  // bounded, or a model that favours newlines would write nothing else
COMMA: /, ?/
COLON: /: ?/
"""
_FENCES = {"```": r"/```[^`\n]*\n/", "````": r"/`{4,}[^`\n]*\n/", "~~~": r"/~~~.*\n/"}  # closer: opener


class CallGrammar:
    """`schemas` are by tool. `added` has the ids of the tokenizer's added tokens, which text cannot match."""

    def __init__(
        self, tool_format: ToolFormat, schemas: Mapping[str, Schema], added: Mapping[str, int]
    ) -> None:
        self._format, self._syntax = tool_format, _SYNTAXES[tool_format.name]
        self._is_xml = tool_format.name == "qwen3_xml"
        self._added = added
        self._rules = rules = Rules(_TERMINALS)
        self._arguments = {
            name: rules.add(xml_arguments(rules, schema) if self._is_xml else schema.lark())
            for name, schema in schemas.items()
        }
        rules.add(self._call(), "call")

    def forced(self, parallel: bool, or_answer: Schema | None) -> str:
        """Calls and nothing else; or, if its schema is given, an answer."""
        rules, syntax = self._rules, self._syntax
        for name, markers in ("opener", self._format.openers), ("closer", self._format.closers):
            if markers:
                rules.add(self._marker(markers[0]), name)
        rules.add(syntax.one, "one")
        more = f"({syntax.between} one)*" if parallel else ""
        answer = f"| {rules.add(or_answer.lark())}" if or_answer else ""
        return rules.grammar(f"{syntax.before} one {more} {syntax.after} {answer}")

    def in_text(self) -> str:
        """Any text, in which a call that opens keeps its schema. As for the parser, code only shows calls."""
        rules, lead, tail = self._rules, self._syntax.lead, self._syntax.tail
        openers = ["<function="] if self._is_xml else self._format.openers  # <tool_call> may be left out
        space = f"SPACE {lead}" if lead else ""
        openings = [rules.lazy(f"PROSE {literal(opener)} {space}") for opener in openers]
        texts = [f"TEXT {self._tokens(text for text in self._added if text not in openers)}"]
        if tokens := self._tokens(openers):
            rules.add(tokens, "opener")  # of two lists that hold a token, llguidance follows only one
            openings.append(f"PROSE opener {space and rules.lazy(space)}")
            texts += ["TEXT opener"] if lead else []
        rules.add(f"{' | '.join(texts)} | ({' | '.join(openings)}) call {tail}", "piece")
        rules.add(f"(TEXT {self._tokens(self._added)})*", "code")
        fences = {closer: rules.lazy(f"LINE {opener}") for closer, opener in _FENCES.items()}
        fenced = [f"{fence} code {rules.lazy(f'LINE {literal(closer)}')}" for closer, fence in fences.items()]
        first = ""
        if self._format.may_open_bare:
            rules.add(" | ".join(map(self._bare_call, self._arguments)), "bare")
            first = f"(bare {tail})?"
        unclosed = f"({' | '.join(fences.values())}) code"
        return rules.grammar(f"{first} (piece | {' | '.join(fenced)})* ({unclosed})? TEXT")

    def _call(self) -> str:
        calls = self._arguments.items()
        if self._is_xml:
            return " | ".join(f"{literal(f'{name}>')} {arguments}" for name, arguments in calls)
        if self._format.name == "mistral":
            marker = self._marker("[ARGS]")
            return " | ".join(f"{literal(name)} ({marker}) {arguments}" for name, arguments in calls)
        # These are the lexemes of %json, so that a reply can begin as both a call and an answer.
        key = _quoted(self._syntax.key)
        named = " | ".join(f"{_quoted(name)} COMMA {key} COLON {arguments}" for name, arguments in calls)
        return f'{_quoted("name")} COLON ({named}) "}}"'

    def _bare_call(self, name: str) -> str:
        """With no opener, JSON may be an answer until it has named a tool and begun its arguments."""
        kind = r'/("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'
        key = r'/\s*,\s*"(arguments|parameters)"\s*:/'
        head = self._rules.lazy(rf"/[\s;]*/ {self._syntax.lead} SPACE {kind} {_quoted(name)} {key}")
        return f'{head} " "? {self._arguments[name]} GAP? "}}"'

    def _marker(self, text: str) -> str:
        return " | ".join(filter(None, [literal(text), self._tokens([text])]))

    def _tokens(self, texts: Iterable[str]) -> str:
        """Any of those that are added tokens, or else nothing."""
        token_ids = ",".join(str(self._added[text]) for text in texts if text in self._added)
        return token_ids and f"<[{token_ids}]>"


def _quoted(text: str) -> str:
    return literal(json.dumps(text, ensure_ascii=False))
