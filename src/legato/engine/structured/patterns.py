"""A schema's regexes are JavaScript's. Those of the grammar are Rust's, and those of the check Python's."""

import re

_ESCAPE = r"\\[pPux]\{[^{}]*\}|\\."
_FIRST_BRACKET = r"\](?=(?:\\.|[^][\\])*+\])"  # a member in Python's [^]a], but the end of JavaScript's [^]
_CLASS = rf"\[\^?(?:{_FIRST_BRACKET})?(?:\[:\w+:\]|\\.|[^]])*+\]?"
_PIECE = re.compile(rf"{_ESCAPE}|{_CLASS}|\(\?<?[=!]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|\[:\w+:\]|.", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\[dDwWsSpP]")
_CODE_POINT = re.compile(r"\\[ux]\{([0-9a-fA-F]{1,6})\}")
_BACKREFERENCE = re.compile(r"\\[1-9k]")
_SPELLINGS = {"[^]": r"[\s\S]", "[]": r"[^\s\S]", "{": r"\{", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_BOUNDARIES = (r"\b", r"\B")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def respell(pattern: str) -> str:
    """The same pattern, in the syntax that all three share."""
    return "".join(_respell_piece(piece[0]) for piece in _PIECE.finditer(pattern))


def for_grammar(pattern: str) -> list[str]:
    """Patterns that llguidance reads, and that every match of `pattern` matches. The first is the main one.

    It lacks lookarounds, word boundaries and backreferences, so they are left out.
    """
    kept: list[str] = []
    leading: list[list[str]] = []  # the lookarounds at the very start
    looking: list[str] = []
    depth = outside = 0
    alternatives = False
    for piece in (found[0] for found in _PIECE.finditer(pattern)):
        if _BACKREFERENCE.match(piece):
            return [""]
        if not looking and piece in _LOOKAROUNDS:
            outside = depth
        depth += piece.startswith("(") - (piece == ")")
        if looking or piece in _LOOKAROUNDS:
            looking.append(piece)
            if depth == outside:
                leading += [looking] if kept == ["^"] else []
                looking = []
        elif piece not in _BOUNDARIES:
            kept.append(piece)
            alternatives |= piece == "|" and not depth
    return ["".join(kept), *(() if alternatives else filter(None, map(_as_pattern, leading)))]


def _as_pattern(lookaround: list[str]) -> str | None:
    match lookaround:
        case ["(?=", *pieces] if {*pieces}.isdisjoint({*_LOOKAROUNDS, *_BOUNDARIES, "^", "$"}):
            return "^(?:" + "".join(pieces)  # as in the rules for a password
        case ["(?!", "^", members, "*", "$", ")"] if re.match(r"\[[^^]", members):
            return f"[^{members[1:]}"  # as in pydantic's Decimal
    return None


def _respell_piece(piece: str) -> str:
    if piece in _SPELLINGS:
        return _SPELLINGS[piece]
    if code_point := _CODE_POINT.fullmatch(piece):
        return rf"\U{code_point[1]:0>8}"
    if not piece.startswith("["):
        return piece
    members = ["[", *(member[0] for member in _MEMBER.finditer(piece, 1)), ""]
    for at, member in enumerate(members[1:-1], 1):
        if member == "[" or (member == "-" and any(map(_CLASS_ESCAPE.match, members[at - 1 : at + 2]))):
            members[at] = "\\" + member  # Rust would read a nested class, or a range from \w
        elif member.startswith("\\"):
            members[at] = _respell_piece(member)
    return "".join(members)
