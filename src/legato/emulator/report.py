"""Spells out the markers in the runtime's reports: tasks, mailboxes and source lines."""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from legato.plan.abi import CONSUMER_WARPS, MAX_TAG, Task
from legato.plan.ops.sample import Sample
from legato.plan.program import Mailbox, Program

_THREAD = re.compile(r"<thread ([-\d ]+)>")
_GLOBAL = re.compile(r"<global ([\w.]+) (\d+) (-?\d+) (\d+)>(?:<holding ([\d ]+)>)?")
_SOURCE_LINE = re.compile(r"(?:common|decode|tiles)/(?:\w+/)*(\w+\.cuh?:\d+)")
_MAX_WAITERS = 12
_MAX_FRAMES = 4


class _Thread(NamedTuple):
    block: int  # of the launch, which has one rank's SMs after another's
    number: int
    step: int
    record: int  # of the task table; negative before the first task
    code: int  # an offset in the library


def explain(report: str, program: Program, library: Path) -> str:
    """The report's first line states the fault. In a deadlock, a line follows for each waiting warp."""
    speller = _Speller(program, library)
    fault, *waiters = report.split("\n")
    return "\n  ".join([speller.spell(fault), *speller.summarise(waiters)])


class _Speller:
    def __init__(self, program: Program, library: Path) -> None:
        self._program = program
        self._library = library
        self._tasks = [task for queue in program.queues for task in queue]

    def spell(self, line: str) -> str:
        line = _GLOBAL.sub(lambda marker: self._name_global(marker, line), line)
        return _THREAD.sub(lambda marker: self._name_thread(_first_thread(marker[0])), line)

    def summarise(self, waiters: list[str]) -> list[str]:
        """One line for an SM's warps that wait at one place. The earliest task, the likely cause, leads."""
        first_at: dict[_Thread, str] = {}
        warps: Counter[_Thread] = Counter()
        for line in sorted(waiters, key=self._urgency):
            place = _first_thread(line)._replace(number=0)
            first_at.setdefault(place, line)
            warps[place] += 1
        lines = [
            self.spell(line) + (f" ({warps[place]} warps wait there)" if warps[place] > 1 else "")
            for place, line in list(first_at.items())[:_MAX_WAITERS]
        ]
        if unlisted := sum(list(warps.values())[_MAX_WAITERS:]):
            lines.append(f"and {unlisted} more warps")
        return lines

    def _urgency(self, line: str) -> tuple[int, int, bool, bool]:
        thread = _first_thread(line)
        task = self._task(thread)
        is_producer = thread.number // 32 >= CONSUMER_WARPS
        return thread.step, task.stage if task else -1, is_producer, "waits at barrier" in line

    def _task(self, thread: _Thread) -> Task | None:
        return self._tasks[thread.record] if 0 <= thread.record < len(self._tasks) else None

    def _name_thread(self, thread: _Thread) -> str:
        warp, lane = divmod(thread.number, 32)
        task = self._task(thread)
        context = [
            f"step {thread.step}, {self._program.describe(task)}" if task else "before any task",
            *self._source(thread.code),
        ]
        rank, sm = divmod(thread.block, self._program.machine.workers)
        return f"SM {sm}{self._of_rank(rank)} warp {warp} lane {lane} ({', '.join(context)})"

    def _of_rank(self, rank: int) -> str:
        return f" of rank {rank}" * (self._program.ranks > 1)

    def _source(self, code: int) -> list[str]:
        """The kernel's line and its inlined callers, where binutils can tell."""
        if not (addr2line := shutil.which("addr2line")):
            return []
        command = [addr2line, "--inlines", "--exe", str(self._library), hex(code)]
        frames = _SOURCE_LINE.findall(subprocess.run(command, capture_output=True, text=True).stdout)
        return [" from ".join(frames[:_MAX_FRAMES])] if frames else []

    def _name_global(self, marker: re.Match[str], line: str) -> str:
        buffer, owner, offset, size = marker[1], self._of_rank(int(marker[2])), int(marker[3]), int(marker[4])
        words = [int(word) for word in (marker[5] or "").split()]
        boxes: Mapping[str, Mailbox] = self._program.mailboxes if buffer == "mail" else {}
        word, where = offset // 4, owner
        if buffer == "inbox" and 0 <= offset < size:
            sender, word = divmod(word, self._program.inbox_words)
            boxes, where = self._program.exchanges, f" from rank {sender} in the inbox{owner}"
        for name, box in boxes.items():
            if 0 <= word - box.offset < box.words:
                return f"word {word - box.offset} of mailbox {name}{where}{self._awaited(box, words, line)}"
        holding = f", which holds {', '.join(map(str, words))}" if words else ""
        return f"byte {offset} of the {size} in {buffer}{owner}{holding}"

    def _awaited(self, box: Mailbox, words: list[int], line: str) -> str:
        if not words or not (task := self._task(thread := _first_thread(line))):
            return ""
        if not box.tagged:
            return f" to reach {(thread.step + 1) * task.arrivals}, and sees {words[0]}"
        stage = self._program.stages[task.stage]
        tagged = words[::2] if stage.polls_64_bit_words else words  # their lower half has the tag
        seen = ", ".join(dict.fromkeys(str(word & MAX_TAG) for word in tagged))
        if isinstance(stage, Sample):
            return f" to carry its round's number, and sees {seen}"
        return f" to carry tag {thread.step * self._program.tags_per_step + task.source_tag}, and sees {seen}"


def _first_thread(text: str) -> _Thread:
    marker = _THREAD.search(text)
    assert marker, text
    return _Thread(*map(int, marker[1].split()))
