"""The ways in which models write a tool call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from legato.engine.prompts.conventions import HARMONY
from legato.engine.prompts.messages import CallWriter, write_call_list
from legato.server.parsing import gemma_calls, harmony
from legato.server.parsing.cursor import Cursor, Reading
from legato.server.parsing.json_calls import read_hermes, read_list, read_llama3, read_mistral
from legato.server.parsing.parts import Calls
from legato.server.parsing.python_calls import FENCE, read_python, write_python
from legato.server.parsing.values import dump
from legato.server.parsing.xml_calls import read_xml, write_xml


@dataclass(frozen=True)
class ToolFormat:
    name: str
    read: Callable[[Cursor, Calls], Reading[None]]  # from the start of an opener
    write: CallWriter
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # any others that it must see
    may_open_bare: bool = False  # a reply may begin with its calls, and no opener
    hints: tuple[str, ...] = ()  # what a prompt for a model that writes this format holds, spaces aside


def _list_format(
    name: str,
    read: Callable[..., Reading[None]],
    write: CallWriter,
    openers: tuple[str, ...],
    closers: tuple[str, ...],
    *hints: str,
) -> ToolFormat:
    """A list of calls, which models write with its opener or without."""
    reader = partial(read, openers=openers, closers=closers)
    return ToolFormat(name, reader, write, openers, closers, may_open_bare=True, hints=hints)


_MISTRAL = ToolFormat(
    "mistral",
    read_mistral,
    lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{dump(arguments)}" for name, arguments in calls),
    ("[TOOL_CALLS]",),
    markers=("[CALL_ID]", "[ARGS]"),
)
HARMONY_CALLS = ToolFormat(
    "openai", harmony.read_harmony, harmony.write_harmony, harmony.OPENERS, markers=HARMONY.markers
)
_FORMATS = (
    ToolFormat(
        "hermes",
        read_hermes,
        lambda calls: "\n".join(f"<tool_call>\n{dump(call._asdict())}\n</tool_call>" for call in calls),
        ("<tool_call>",),
        ("</tool_call>",),
        hints=('<tool_call>{"name"', "<|im_sep|>"),  # the second is Phi-4's, which has no format of its own
    ),
    ToolFormat(
        "qwen3_xml",
        read_xml,
        write_xml,
        ("<tool_call>", "<function="),
        ("</tool_call>",),
        hints=("<tool_call><function=",),
    ),
    ToolFormat(
        "llama3_json",
        read_llama3,
        lambda calls: "; ".join(dump({"name": name, "parameters": arguments}) for name, arguments in calls),
        ("<|python_tag|>",),
        may_open_bare=True,
    ),
    _list_format(
        "granite",
        read_list,
        lambda calls: "<|tool_call|>" + write_call_list(calls),
        ("<|tool_call|>", "<tool_call>"),  # it is told to write the first, and 3.1 often spells the second
        ("</tool_call>",),
        "<|tool_call|>",
    ),
    _list_format(
        "phi4_mini_json",
        read_list,
        lambda calls: f"<|tool_call|>{write_call_list(calls)}<|/tool_call|>",
        ("<|tool_call|>", "functools"),
        ("<|/tool_call|>",),
        "<|/tool|>",
        "functools[",
    ),
    _MISTRAL,
    replace(_MISTRAL, name="mistral_list", write=lambda calls: "[TOOL_CALLS]" + write_call_list(calls)),
    _list_format(
        "pythonic", read_python, write_python, ("<|python_tag|>", "<|python_start|>"), ("<|python_end|>",)
    ),
    _list_format(
        "gemma3",
        read_python,
        lambda calls: f"{FENCE}\n{write_python(calls)}\n```",
        (FENCE,),
        ("```",),
        "<start_of_turn>",
    ),
    ToolFormat(
        "gemma4",
        gemma_calls.read_gemma,
        gemma_calls.write_gemma,
        (gemma_calls.OPENER,),
        (gemma_calls.CLOSER,),
        (gemma_calls.QUOTE,),
    ),
    HARMONY_CALLS,
)
TOOL_FORMATS = {each.name: each for each in _FORMATS}
# What structured output makes a model write if it has no format of its own.
BARE_LIST = _list_format("bare_list", read_list, write_call_list, (), ())
