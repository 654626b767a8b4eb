"""From a corpus to a folder of token ids that any run can train on."""

import os
from typing import Any, cast

from jaxemb import models
from jaxemb.api.options import PrepareOptions
from jaxemb.config import TOKENIZER_NAMES, TrainConfig, flag, read_settings
from jaxemb.data.preparing import write_prepared
from jaxemb.data.reading import Encode, Reader
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError
from jaxemb.io.paths import PathLike


def prepare(
    corpus: CorpusLike,
    *,
    out: PathLike,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Tokenises `corpus` once. `train` takes the folder as its corpus, and reads it by ranges.

    Args:
        corpus: Whatever `train` takes.
        out: A new folder, here or on gs://.
        overwrite: Whether to replace a prepared corpus in `out`.
        progress: Whether to show progress on stderr.
        **settings: The command's flags, with underscores. GPT and BERT need `model`.

    Returns:
        A dict with `out`, the number of `tokens`, and that of distinct ones as `vocab_size`.

    Example:
        >>> list(jaxemb.prepare("corpus.txt", out="prepared", workers=1))
        ['out', 'tokens', 'vocab_size']
    """
    options = PrepareOptions.from_options(settings)
    given = {name: value for name, value in settings.items() if value is not None}

    def encode(*arguments: Any) -> Any:
        """Only a model of subwords gets here, so no other waits for its spec to import JAX."""
        return cast(Encode, models.spec_of(options.model).encode)(*arguments)

    reader = Reader(_config(options), options.model, encode, given, progress)
    workers = options.workers or os.cpu_count() or 1
    vocabulary, summary = write_prepared(reader, corpus, out, overwrite, workers)
    return {"out": os.fspath(out), "tokens": summary.tokens, "vocab_size": len(vocabulary)}


def _config(options: PrepareOptions) -> TrainConfig:
    config_type, settings = models.config_type(options.model), dict(vars(options))
    del settings["model"], settings["workers"], settings["preset"]
    if not config_type().running_text:
        for name in filter(settings.get, ("max_vocab", "min_count")):
            raise JaxembError(f"Every word is kept, so give {flag(name)} to `train` instead.")
        if options.tokenizer not in (None, *TOKENIZER_NAMES):
            raise JaxembError(f"--tokenizer {options.tokenizer} needs --model gpt or --model bert.")
    return read_settings(config_type, settings, preset=options.preset)[0]
