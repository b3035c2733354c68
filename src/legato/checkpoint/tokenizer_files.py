"""Fetches a tokenizer's files, finds their faults before the weights download, and loads them.

The complaints of transformers name neither the file nor the cause.
"""

import copy
import json
import logging
from fnmatch import fnmatch
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import (
    AutoTokenizer,
    LlamaTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from legato.checkpoint.files import read_json, require_content
from legato.checkpoint.source import CONFIG, Source
from legato.errors import CheckpointError

_WHOLE = "tokenizer.json"
_SENTENCEPIECE = "tokenizer.model"
_TEKKEN = "tekken.json"  # Mistral's own format
_PARTS = (_SENTENCEPIECE, "vocab.json", "merges.txt")  # what tokenizer.json is built from
_OLD_TEMPLATE = "chat_template.json"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", _OLD_TEMPLATE)
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")

_log = logging.getLogger("legato")


def fetch_tokenizer(source: Source) -> None:
    vocabulary = (_WHOLE, _TEKKEN) if _WHOLE in source.files or _TEKKEN in source.files else _PARTS
    patterns = (*vocabulary, *_SETTINGS, *_TEMPLATES)
    files = sorted(file for file in source.files if any(fnmatch(file, pattern) for pattern in patterns))
    source.fetch(files)
    for file in files:
        check = _check_settings if file in _SETTINGS else require_content
        check(source.folder / file)
    if _SENTENCEPIECE in files and not _reads_sentencepiece():
        raise CheckpointError(
            f"{source.name} has a SentencePiece {_SENTENCEPIECE} and no {_WHOLE}; "
            "to read it, run `pip install sentencepiece protobuf`"
        )


def load_tokenizer(folder: Path, name: str, config: PreTrainedConfig) -> PreTrainedTokenizerBase | None:
    """None if the folder has no vocabulary, for which transformers would make up an empty tokenizer."""
    vocabulary = [file for file in (_WHOLE, _TEKKEN, *_PARTS) if (folder / file).exists()]
    if not vocabulary:
        return None
    config = copy.copy(config)
    config._name_or_path = name  # transformers knows by name the models that declare a wrong class
    try:
        with TemporaryDirectory() as scratch:
            _copy_as_utf8(folder, Path(scratch))
            if vocabulary[0] == _TEKKEN:
                tokenizer = _from_tekken(folder / _TEKKEN, Path(scratch))
            else:
                tokenizer = _from_folder(Path(scratch), config)
        if not tokenizer.chat_template and (folder / _OLD_TEMPLATE).exists():
            tokenizer.chat_template = read_json(folder / _OLD_TEMPLATE).get("chat_template")
        if not tokenizer.chat_template and _TEKKEN in vocabulary:
            tokenizer.chat_template = _mistrals_template(folder / _TEKKEN)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = " ".join(str(error).split())
        raise CheckpointError(f"cannot read the tokenizer in {folder}: {cause}") from error
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _copy_as_utf8(folder: Path, scratch: Path) -> None:
    """transformers refuses JSON with a byte order mark, and would put a template's in each prompt."""
    for file in (CONFIG, *_SETTINGS):
        if (folder / file).exists():
            (scratch / file).write_text(json.dumps(read_json(folder / file)))
    for path in (path for pattern in _TEMPLATES for path in folder.glob(pattern)):
        target = scratch / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        try:
            target.write_text(path.read_text("utf-8-sig"), "utf-8")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} must be saved as UTF-8: {error}") from error
    # Not tekken.json: given mistral-common, transformers would pick a class that has no chat template.
    for file in (_WHOLE, *_PARTS):
        if (folder / file).exists():
            data = (folder / file).read_bytes()
            if file != _SENTENCEPIECE:
                data = data.decode(json.detect_encoding(data)).encode()
            (scratch / file).write_bytes(data)


def _from_folder(folder: Path, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False
    )
    # This class reads any vocabulary as SentencePiece's, which drops the spaces of a byte-level one.
    if isinstance(tokenizer, LlamaTokenizer) and (folder / _WHOLE).exists():
        match read_json(folder / _WHOLE):
            case {"decoder": {"type": "ByteLevel"}}:
                tokenizer = TokenizersBackend.from_pretrained(folder)
    return tokenizer


def _from_tekken(path: Path, settings: Path) -> PreTrainedTokenizerBase:
    """The converter knows the special tokens, and `from_pretrained` where templates are kept."""
    converted = convert_tekken_tokenizer(str(path), chat_template="")
    converted.backend_tokenizer.save(str(settings / _WHOLE))
    # Mistral's own tokenizer begins a text with BOS, and the pattern in its own file needs no fix.
    options: dict[str, Any] = {
        "add_bos_token": True,
        "fix_mistral_regex": False,
        **converted.special_tokens_map,
    }
    tokenizer: PreTrainedTokenizerBase = TokenizersBackend.from_pretrained(settings, **options)
    return tokenizer


def _mistrals_template(tekken: Path) -> str | None:
    if not find_spec("mistral_common"):
        _log.warning("%s comes without a chat template. To chat, run `pip install mistral-common`.", tekken)
        return None
    templates = import_module("mistral_common.integrations.chat_templates.chat_templates")
    return str(templates.convert_tokenizer_to_chat_template(tekken))


def _check_settings(path: Path) -> None:
    length = read_json(path).get("model_max_length")
    if not isinstance(length, int | float | None):  # it would load, and then fail on every text
        raise CheckpointError(f"{path}: model_max_length must be a number, not {length!r}")


def _reads_sentencepiece() -> bool:
    return all(map(find_spec, ("sentencepiece", "google", "google.protobuf")))  # a parent before its child
