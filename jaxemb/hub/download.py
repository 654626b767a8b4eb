"""Finds the folder that `hf:NAME` stands for, and downloads only what jaxemb reads."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError, excerpt, gist

PREFIX = "hf:"


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """The cached folder of `hf:NAME` or `hf:NAME@REVISION`, with the files that match."""
    import huggingface_hub
    from huggingface_hub import errors, utils

    class Bar(utils.tqdm):
        """Shown only on a terminal, and not for files that are there already."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": None, "delay": 1, "leave": False})

    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    logging.getLogger("httpx").setLevel(logging.WARNING)  # It would log each request.
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=list(patterns), tqdm_class=Bar
            )
        )
    except errors.HFValidationError:
        problem = "is not a model's name. One looks like hf:google-bert/bert-base-uncased"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {excerpt(revision)}"
    except errors.RepositoryNotFoundError:
        problem = "was not found. Check the name, and for a private or gated model set HF_TOKEN"
    except Exception as error:  # The library lets those of its HTTP client through.
        cause = gist(error.__cause__ or error)
        problem = (
            f"could not be downloaded ({cause}). Check the name and the connection, or give a "
            "folder that holds the model"
        )
    raise JaxembError(f"{name} {problem}.")
