"""Fetches a tokenizer's files, and finds their faults before the weights download.

transformers reads them later, and its complaints name neither the file nor the cause.
"""

import json
from importlib.util import find_spec
from pathlib import Path

from legato.checkpoint.files import read_json, require_content
from legato.checkpoint.source import Source
from legato.errors import CheckpointError

_WHOLE = "tokenizer.json"
_SENTENCEPIECE = "tokenizer.model"
_PARTS = (_SENTENCEPIECE, "vocab.json", "merges.txt")  # what tokenizer.json is built from
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = "chat_template.jinja"


def fetch_tokenizer(source: Source) -> None:
    vocabulary = (_WHOLE,) if _WHOLE in source.files else _PARTS
    files = [file for file in (*vocabulary, *_SETTINGS, _TEMPLATE) if file in source.files]
    source.fetch(files)
    for file in files:
        check = _check_settings if file in _SETTINGS else require_content
        check(source.folder / file)
    if _SENTENCEPIECE in files and not _reads_sentencepiece():
        raise CheckpointError(
            f"{source.name} has a SentencePiece {_SENTENCEPIECE} and no {_WHOLE}; "
            "to read it, run `pip install sentencepiece protobuf`"
        )


def _check_settings(path: Path) -> None:
    length = read_json(path).get("model_max_length")
    if not isinstance(length, int | float | None):  # it would load, and then fail on every text
        raise CheckpointError(f"{path}: model_max_length must be a number, not {length!r}")
    if json.detect_encoding(path.read_bytes()) != "utf-8":
        raise CheckpointError(f"{path} must be saved as UTF-8, without a byte order mark")


def _reads_sentencepiece() -> bool:
    return all(map(find_spec, ("sentencepiece", "google", "google.protobuf")))  # a parent before its child
