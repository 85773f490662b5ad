"""Downloads from the Hugging Face Hub, before any cell starts."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runners.errors import UsageError
from runners.models.checkpoint.files import INDEX, SINGLE_FILE, TOKENIZER_FILES, shard_names


def fetch_config(repo: str, revision: str | None) -> Path:
    """Fetches config.json, and returns its snapshot's folder. Offline, an earlier download is used."""
    # Imported here: it takes longer than the rest of the driver, and miniatures never need it.
    from huggingface_hub import hf_hub_download

    with _explaining_failure(repo):
        return Path(hf_hub_download(repo, "config.json", revision=revision)).parent


def fetch(
    repo: str, revision: str | None, with_weights: bool, with_code: bool, depth: int | None = None
) -> Path:
    """The snapshot's folder, which is named after its commit."""
    from huggingface_hub import snapshot_download

    folder = fetch_config(repo, revision)
    wanted = ["*.py"] if with_code else []
    if with_weights:
        wanted += [SINGLE_FILE, INDEX, *TOKENIZER_FILES]
    with _explaining_failure(repo):
        if wanted:
            snapshot_download(repo, revision=folder.name, allow_patterns=["config.json", *wanted])
        if with_weights and (folder / INDEX).exists() and not (folder / SINGLE_FILE).exists():
            snapshot_download(repo, revision=folder.name, allow_patterns=shard_names(folder, depth))
    return folder


@functools.cache  # a check plans several times
def fetch_tokenizer(repo: str, commit: str) -> None:
    from huggingface_hub import snapshot_download

    with _explaining_failure(repo):
        snapshot_download(repo, revision=commit, allow_patterns=list(TOKENIZER_FILES))


@contextmanager
def _explaining_failure(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client and its HTTP library share no base class
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"{repo} is not a local folder, and could not be fetched from the Hub ({cause}). "
            "Check the name; a gated model needs HF_TOKEN."
        ) from None
