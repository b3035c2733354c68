"""Weights in safetensors files, checked against a ModelSpec before any is used."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from legato.checkpoint.families import stored_name
from legato.checkpoint.files import read_json, require_content
from legato.checkpoint.source import Source, explain_absence
from legato.checkpoint.spec import ModelSpec
from legato.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ROUNDED_DTYPES = {"F16": "float16", "F32": "float32"}
_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # older checkpoints store it, though the config determines it
_EMBEDDING, _HEAD = stored_name("embedding"), stored_name("head")

_log = logging.getLogger("legato")


@dataclass(frozen=True)
class _Entry:
    """What a file's header says about one tensor."""

    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        """A view of the mapped file. Each read maps it anew, so that the pages go when the view does."""
        with _open(self.file) as file:
            tensor: torch.Tensor = file.get_tensor(self.key)
        return tensor


class StoredWeights:
    def __init__(self, source: Source, spec: ModelSpec) -> None:
        """Fetch and check the files. `self.spec` is `spec`, untied if they hold a distinct head."""
        entries = _read_headers(_fetch_shards(source))
        _check_dtypes(source.name, entries.values())
        self.spec = _settle_tie(spec, entries)
        _check_shapes(source.name, self.spec, entries)
        self._entries = {name: entries[stored_name(name)] for name in self.spec.tensor_shapes()}
        if rounded := sorted({_ROUNDED_DTYPES[e.dtype] for e in entries.values() if e.dtype != "BF16"}):
            _log.warning("Rounding the %s weights of %s to bfloat16.", " and ".join(rounded), source.name)
        if "adapter_config.json" in source.files:
            _log.warning("The LoRA adapter beside the weights of %s is not applied.", source.name)

    def tensor(self, name: str, device: torch.device) -> torch.Tensor:
        # Always a copy: a view would change, or fault, if the file did.
        return self._entries[name].read().to(device, torch.bfloat16, copy=True)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    require_content(path)
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged; download it again ({error})") from error
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def _fetch_shards(source: Source) -> list[Path]:
    if _SINGLE_FILE in source.files:  # transformers, too, prefers it to an index
        shards = [_SINGLE_FILE]
    elif _INDEX in source.files:
        source.fetch([_INDEX])
        shards = _read_index(source.folder / _INDEX)
    elif source.origin == "cache":
        raise CheckpointError(
            f"the weights of {source.name} are not in the cache, and the Hub is out of reach"
        )
    else:
        raise explain_absence(source.name, source.files, f"{_SINGLE_FILE} or {_INDEX}")
    if absent := [shard for shard in shards if shard not in source.files]:
        raise CheckpointError(
            f"{source.name} lacks {_some(absent)}, which its index lists; the download may be unfinished"
        )
    # aria2 gives a file its full length at once, so only its control file shows that data is lacking.
    if partial := [shard for shard in shards if f"{shard}.aria2" in source.files]:
        raise CheckpointError(
            f"{source.name} is an unfinished download: aria2 has not completed {_some(partial)}"
        )
    source.fetch(shards)
    return [source.folder / shard for shard in shards]


def _read_index(path: Path) -> list[str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names")
    return sorted(set(weight_map.values()))


def _read_headers(shards: list[Path]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for shard in shards:
        with _open(shard) as file:
            keys: list[str] = file.keys()
            for key in keys:
                if key.endswith(_DERIVED_SUFFIX):
                    continue
                if key in entries:
                    raise CheckpointError(f"{key} is stored twice, in {entries[key].file} and {shard.name}")
                header = file.get_slice(key)
                entries[key] = _Entry(shard, key, header.get_dtype(), tuple(header.get_shape()))
    return entries


def _check_dtypes(name: str, entries: Collection[_Entry]) -> None:
    for entry in entries:
        if entry.dtype != "BF16" and entry.dtype not in _ROUNDED_DTYPES:
            raise CheckpointError(
                f"{name} stores {entry.key} as {entry.dtype}; only BF16, F16 and F32 are supported, "
                "not quantised weights"
            )


def _settle_tie(spec: ModelSpec, entries: dict[str, _Entry]) -> ModelSpec:
    """Follow transformers where a tied model stores a head. If it stays tied, `entries` loses the head."""
    if not spec.tied_head or _HEAD not in entries:
        return spec
    head = entries[_HEAD]
    embedding = entries.setdefault(_EMBEDDING, head)  # some savers keep the pair under the head's name
    # The one question that headers cannot answer.
    if embedding is head or torch.equal(embedding.read(), head.read()):
        del entries[_HEAD]
        return spec
    _log.warning("The config ties the head to the embedding, but the stored head differs, so it is used.")
    return replace(spec, tied_head=False)


def _check_shapes(name: str, spec: ModelSpec, entries: dict[str, _Entry]) -> None:
    expected = {stored_name(tensor): shape for tensor, shape in spec.tensor_shapes().items()}
    if missing := [key for key in expected if key not in entries]:
        raise CheckpointError(f"{name} lacks tensors that its config.json calls for: {_some(missing)}")
    if unexplained := [key for key in entries if key not in expected]:
        raise CheckpointError(
            f"{name} has tensors that its config.json does not explain: {_some(unexplained)}"
        )
    for key, shape in expected.items():
        if entries[key].shape != shape:
            raise CheckpointError(
                f"{name} stores {key} with shape {entries[key].shape}, but its config.json calls for {shape}"
            )


def _some(names: list[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
