"""A run's whole model, read only when needed, since queries on its vectors need no JAX."""

import dataclasses
from typing import TYPE_CHECKING, Any

from jaxemb import models
from jaxemb.errors import JaxembError
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxemb.contracts import Trained


class StoredWeights:
    def __init__(self, run: Run, record: RunRecord) -> None:
        self._run, self._record = Run(run.path.absolute()), record
        self._trained: Trained[Any] | None = None

    def read(self) -> "Trained[Any]":
        """The best checkpoint of a run that has held-out text, or else the newest."""
        self._trained = self._trained or self._read()
        return self._trained

    def _read(self) -> "Trained[Any]":
        from jaxemb.contracts import Trained
        from jaxemb.storage.checkpoints import restore_params

        run, record = self._run, self._record
        if run.record() != record:
            raise JaxembError(f"{run.path} has moved or been trained anew. Load it again.")
        if (params := restore_params(run)) is None:
            remedy = "with --overwrite" if run.result() else "to carry on"
            raise JaxembError(f"{run.path} has no checkpoint. Run its train command {remedy}.")
        kind = models.config_type(record.model)
        known = {field.name for field in dataclasses.fields(kind)}
        config = kind(**{name: value for name, value in record.config.items() if name in known})
        vocabulary = Vocabulary.load(run.tokenizer)
        if len(vocabulary) != len(models.family(record.model).word_vectors(config, params)):
            raise JaxembError(f"{run.path} is damaged: its vocabulary does not fit its weights.")
        counts = record.corpus.get("counts")
        return Trained(config, params, vocabulary, counts and run.path / counts)
