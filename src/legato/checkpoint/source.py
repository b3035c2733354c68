"""Where a checkpoint's files are: in a folder, or on the Hugging Face Hub."""

import logging
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from legato.errors import CheckpointError

CONFIG = "config.json"
_LISTING_TIMEOUT_SECONDS = 10
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")

_LORA = "is a LoRA adapter, not a whole model; merge it into its base model first (PEFT's merge_and_unload)"
_GGUF = "is in GGUF format, which is not supported; use the model's safetensors release"
_PICKLE = "has only pickled weights, which are unsafe to load; convert them to safetensors"
_UNFINISHED = "is an unfinished download; finish it and try again"
# What stands where a needed file should, most telling first.
_IMPOSTORS = {
    "adapter_config.json": _LORA,
    "*.incomplete": _UNFINISHED,
    "*.part": _UNFINISHED,
    "*.crdownload": _UNFINISHED,
    "*.gguf": _GGUF,
    "model-*-of-*.safetensors": _UNFINISHED,
    "consolidated*": "is in its publisher's own format; use its release for transformers",
    "pytorch_model*.bin": _PICKLE,
    "*.pth": _PICKLE,
    "snapshots": "is a Hub cache entry; give the model's id, or a folder inside its snapshots/",
}

_log = logging.getLogger("legato")


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    files: Collection[str]  # those that are in the folder, or can be fetched into it
    origin: Literal["folder", "hub", "cache"] = "folder"

    def fetch(self, files: Iterable[str]) -> None:
        """Bring those of `files` that the source has into its folder."""
        if self.origin == "hub":
            for file in files:
                if file in self.files:
                    # A snapshot's folder is named after its commit, so all files are of one version.
                    _download(self.name, file, revision=self.folder.name)


def locate(name: str) -> Source:
    """The folder of that name or, failing that, the Hub model. It is known to have a config.json."""
    if not name.strip():
        raise CheckpointError("the model's name is empty; give a folder or a Hugging Face id")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _in_folder(name, path)
    if os.path.exists(path):
        if path.suffix.lower() == ".gguf":
            raise CheckpointError(f"{name} {_GGUF}")
        raise CheckpointError(f"{name} is a file; give the folder that holds {CONFIG} and the weights")
    if page := _HUB_PAGE.match(name):
        raise CheckpointError(f"{name} is a web address; give the model's id, {page[1]}")
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        raise CheckpointError(f"there is no folder {name}, and it is not a Hugging Face id") from None
    return _on_hub(name)


def explain_absence(name: str, files: Collection[str], wanted: str) -> CheckpointError:
    """Why a model lacks `wanted`, judging by the files that it has."""
    for pattern, cause in _IMPOSTORS.items():
        if any(fnmatch(file, pattern) for file in files):
            return CheckpointError(f"{name} {cause} (it has no {wanted})")
    return CheckpointError(f"{name} has no {wanted}")


def _in_folder(name: str, folder: Path) -> Source:
    try:
        files = frozenset(os.listdir(folder))
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from error
    if CONFIG not in files:
        raise explain_absence(name, files, CONFIG)
    return Source(name, folder.absolute(), files)


def _on_hub(name: str) -> Source:
    try:
        listing = hub.HfApi().model_info(name, timeout=_LISTING_TIMEOUT_SECONDS).siblings or []
    except Exception as error:  # network errors are those of an HTTP library that changes between versions
        cached = hub.try_to_load_from_cache(name, CONFIG)
        if not isinstance(cached, str):
            raise _explain_hub_failure(name, error) from error
        if not isinstance(error, hub_errors.OfflineModeIsEnabled):
            _log.warning("The Hugging Face Hub did not list %s, so its cached copy is used.", name)
        return replace(_in_folder(name, Path(cached).parent), origin="cache")
    files = frozenset(file.rfilename for file in listing)
    if CONFIG not in files:
        raise explain_absence(name, files, CONFIG)
    # Asking for the branch, not a commit, records in the cache which snapshot to use offline.
    return Source(name, _download(name, CONFIG, revision="main").parent, files, origin="hub")


def _download(name: str, file: str, revision: str) -> Path:
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise _explain_hub_failure(name, error) from error


def _explain_hub_failure(name: str, error: Exception) -> CheckpointError:
    if isinstance(error, hub_errors.GatedRepoError):
        return CheckpointError(
            f"{name} is gated; ask for access at https://huggingface.co/{name}, then run `hf auth login`"
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return CheckpointError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub; "
            "check the spelling or, for a private model, run `hf auth login`"
        )
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return CheckpointError(f"{name} is neither a folder nor in the Hub cache, and HF_HUB_OFFLINE is set")
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return CheckpointError(
        f"{name} is not a folder, and fetching it from the Hugging Face Hub failed: {cause}"
    )
