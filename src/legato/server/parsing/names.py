"""The names by which a user picks a parser."""

from typing import Literal

ToolCallParser = Literal["auto", "none", "hermes", "qwen3_xml", "llama3_json", "granite", "mistral"]
ReasoningParser = Literal["auto", "none", "qwen3", "mistral"]
