"""Fetches a checkpoint's files from the model hub, or finds them in its cache."""

import contextlib
import os
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from model_runtime.config import StartupError
from model_runtime.folder import WEIGHT_FILES, Folder

# By name, because a pattern also matches in subfolders, such as a fine-tune's checkpoint-500/.
_ALWAYS_READ = [
    *("config.json", "generation_config.json", "tokenizer.json"),
    *("preprocessor_config.json", "processor_config.json"),
]
_DESCRIPTION = [
    *_ALWAYS_READ,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "adapter_config.json"),
    *(f"{name}.index.json" for name in WEIGHT_FILES),
]
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")


def from_hub(source: str, *, weights: bool) -> Folder:
    """Returns the files of `owner/name` or `owner/name@revision`. A full cache needs no network."""
    repository, _, revision = source.partition("@")

    def fetch(names: list[str], *, cached: bool = False) -> Folder:
        path = snapshot_download(
            repository, revision=revision or None, allow_patterns=names, local_files_only=cached
        )
        return Folder(Path(path), source)

    with contextlib.suppress(OSError, ValueError):
        folder = fetch(_ALWAYS_READ, cached=True)
        described = folder.has("config.json") and folder.has_tokenizer()
        if described and (folder.has_weights() or not weights):
            return folder
    try:
        folder = fetch(_DESCRIPTION)
        for name in WEIGHT_FILES:
            if weights and not folder.has_weights():
                folder = fetch([name, *folder.weight_files()])
    except StartupError:
        raise
    except Exception as error:  # The HTTP client's errors have no narrower base.
        raise StartupError(f"cannot serve {source}: {_cause(error, repository)}") from error
    return folder


def _cause(error: Exception, repository: str) -> str:
    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms on the model hub, and set HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return "the model hub has no such revision of it"
    if "/" not in repository:
        return "it is no folder, and a hub name has its owner, as in openai/whisper-base"
    if isinstance(error, RepositoryNotFoundError):
        return "it is no folder, and not on the model hub; for a private model, set HF_TOKEN"
    if isinstance(error, OSError) and error.filename:
        return (
            f"{error.filename} cannot be written ({error.strerror}); set HF_HOME to another place"
        )
    said = (str(error).strip() or type(error).__name__).splitlines()[0]
    # Only their names: a proxy's URL may hold a password.
    proxies = [name for name in os.environ if name.upper() in _PROXY_VARIABLES and os.environ[name]]
    through = f"; check the proxy in {' and '.join(proxies)}" if proxies else ""
    return f"it is no folder, and the model hub did not give it ({said}){through}"
