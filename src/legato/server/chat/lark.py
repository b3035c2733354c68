"""Puts a Lark grammar together."""

import json

from legato.engine.structured.trial import MAX_CHARACTERS
from legato.errors import InputError
from legato.server.cancellation import check_wanted


class Rules:
    def __init__(self, preamble: str) -> None:
        self._lines = [preamble]
        self._characters = 0

    def add(self, body: str, name: str = "", options: str = "") -> str:
        """Defines a rule and returns its name, which is made up unless it is given."""
        check_wanted()
        self._characters += len(body)  # each of a tool's parameters may repeat all its definitions
        if self._characters > MAX_CHARACTERS:
            raise InputError(f"the tools' schemas make a grammar of over {MAX_CHARACTERS:,} characters")
        name = name or f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def lazy(self, terminal: str) -> str:
        return self.add(terminal, options="[lazy]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text)
