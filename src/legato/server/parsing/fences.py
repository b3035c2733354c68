"""Follows Markdown's code fences and spans, in which a call is shown and not made."""

import re

# A fence may stand in a quote or a list, and models also open one at the end of a line of words.
_WORDS = r"[^`\n]++(?=`{3,}+\w*+\r?$)"
_FENCE = re.compile(rf"^([ \t>*+\-\d.)]*+)({_WORDS})?(`{{3,}}+(?!.*`)|~{{3,}}+)(.*)", re.MULTILINE)
_BACKTICKS = re.compile("`+")


class Fences:
    def __init__(self) -> None:
        self._fence: re.Match[str] | None = None
        self._line: list[str] = []
        self._searched = 0  # how many pieces of the line have been searched for spans
        self.span = ""  # the backticks of the span that they leave open

    def add(self, text: str) -> None:
        lines, newline, rest = text.rpartition("\n")
        if newline:
            self._read("".join(self._line) + lines)
            self._line, self._searched, self.span = [], 0, ""
        self._line.append(rest)

    def in_code(self) -> bool:
        """Whether the text ends in a fence, or just after the backticks that open a span."""
        text = "".join(self._line[self._searched :])
        if self._fence and not self._searched:
            self._read(text)  # Mistral's call follows a closing fence with no line break
            if not self._fence:
                self._line, text = [], ""
        self._searched = len(self._line)
        for run in _BACKTICKS.findall(text):
            self.span = "" if run == self.span else self.span or run
        return bool(self._fence or (self.span and text.rstrip().endswith(self.span)))

    def _read(self, lines: str) -> None:
        for found in _FENCE.finditer(lines):
            margin, words, run, rest = found.groups()
            if self._fence is None:
                self._fence = found
            elif run.startswith(self._fence[3]) and not (words or rest.strip()):
                quoted = margin.replace(" ", "").replace("\t", "") == ">" * self._fence[1].count(">")
                if quoted and len(margin) < len(self._fence[1]) + 4:
                    self._fence = None
