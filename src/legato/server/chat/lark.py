"""Puts a Lark grammar together."""

import json
from collections.abc import Iterable, Mapping

from legato.engine.cancellation import check_wanted
from legato.engine.structured.trial import MAX_CHARACTERS
from legato.errors import InputError


class Rules:
    """`added` has the ids of the tokenizer's added tokens, which text cannot match."""

    def __init__(self, preamble: str, added: Mapping[str, int]) -> None:
        self.added = added
        self._lines = [preamble]
        self._characters = self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"rule{self._names}"

    def add(self, body: str, name: str = "", options: str = "") -> str:
        """Defines a rule and returns its name, which is made up unless it is given."""
        check_wanted()
        self._characters += len(body)  # each of a tool's parameters may repeat all its definitions
        if self._characters > MAX_CHARACTERS:
            raise InputError(f"the tools' schemas make a grammar of over {MAX_CHARACTERS:,} characters")
        name = name or self.new_name()
        self._lines.append(f"{name}{options}: {body}")
        return name

    def lazy(self, terminal: str) -> str:
        return self.add(terminal, options="[lazy]")

    def terminal(self, body: str) -> str:
        return self.add(body, self.new_name().upper())

    def tokens(self, texts: Iterable[str]) -> str:
        """Any of those that are added tokens, or else nothing."""
        ranges: list[list[int]] = []  # Gemma has thousands
        for token in sorted(self.added[text] for text in texts if text in self.added):
            if ranges and ranges[-1][1] == token - 1:
                ranges[-1][1] = token
            else:
                ranges.append([token, token])
        return f"<[{','.join(f'{first}-{last}' for first, last in ranges)}]>" if ranges else ""

    def marker(self, text: str) -> str:
        """As its token, or spelled out."""
        return f"({' | '.join(filter(None, [literal(text), self.tokens([text])]))})"

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text)
