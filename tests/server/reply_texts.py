"""Pieces of replies, for the parser's tests."""

from server.parsing_rig import STRING

from legato.engine.prompts.messages import ToolCall

F, G = '{"name": "f", "arguments": {"count": 1}}', '{"name": "g"}'
BOTH = [ToolCall("f", {"count": 1}), ToolCall("g", {})]
HERMES_G = f"<tool_call>\n{G}\n</tool_call>"
CLOSERS = "\n</parameter>\n</function>\n</tool_call>"


def p(name, text):
    return f"<parameter={name}>\n{text}\n</parameter>\n"


def xml(*parameters, name="f"):
    return f"<tool_call>\n<function={name}>\n{''.join(parameters)}</function>\n</tool_call>"


Q = '<|"|>'
ANNOUNCED = ["hermes", "qwen3_xml", "granite", "phi4_mini_json", "mistral", "gemma3", "gemma4"]
XML_F, XML_G = xml(p("count", 1)), xml(name="g")


def either(*others):
    return {"anyOf": [STRING, *others]}


NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
