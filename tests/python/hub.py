"""Files from Hugging Face. A test that needs one is skipped where that cannot be reached."""

import functools
from pathlib import Path

import pytest


@functools.cache
def hub_is_reachable():
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(
            hub.hf_hub_url("Xenova/all-MiniLM-L6-v2", "tokenizer.json"), timeout=30
        )
    except Exception:  # The HTTP client's errors have no common base across its releases.
        return False
    return True


def fetch(repository, file):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file, local_files_only=True))
    except LocalEntryNotFoundError:
        if not hub_is_reachable():
            pytest.skip(f"{repository} is not in the cache, and Hugging Face cannot be reached")
    return Path(hf_hub_download(repository, file))


def model_folder(repository, *files):
    for file in ("config.json", *files):
        fetch(repository, file)
    return fetch(repository, "model.safetensors").parent
