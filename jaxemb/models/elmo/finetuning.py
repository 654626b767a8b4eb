"""ELMo's input transformation: all layers of the frozen biLM, for the task to mix."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.finetuning.backbone import Backbone, RowKeys
from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions, Recipe
from jaxemb.finetuning.embedding import MeanEncoder, text_backbone
from jaxemb.finetuning.model import scratch
from jaxemb.finetuning.sequences import Inputs, PackedRows
from jaxemb.finetuning.words import SECOND, word_backbone
from jaxemb.inference.embedding import embed_batches
from jaxemb.models.elmo.config import ELMoConfig
from jaxemb.models.elmo.data import END, START, forms_of
from jaxemb.models.elmo.embedder import ELMoEmbedder
from jaxemb.models.elmo.model import ELMo, ScalarMix
from jaxemb.progress import Meter
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Trained

_SAMPLED_WORDS = 1000
_EMBED = Recipe(learning_rate=2e-3, dropout=0.1, steps=600, epochs=range(1, 11), batch_size=32)


def backbone(trained: Trained[ELMoConfig], task: Task, config: FinetuneConfig) -> Backbone:
    vocabulary, shape = trained.vocabulary, (trained.config.layers + 1, trained.config.dim)
    tokenizer, common = vocabulary.tokenizer, vocabulary.words[:_SAMPLED_WORDS]
    # A corpus without capitals, such as Penn Treebank, has left them untrained.
    lower = sum(word != word.lower() for word in common) < len(common) / 100
    ids: dict[str, int] = {}  # The words met so far, since ELMo can read any.

    def ids_of(word: str) -> list[int]:
        in_pieces = tokenizer.subwords or tokenizer.name == "chars"
        forms = (in_pieces and tokenizer.split(word)) or [word]
        forms = [form.lower() if lower and form not in vocabulary.ids else form for form in forms]
        return [ids.setdefault(form, len(ids)) for form in forms]

    def vectors(inputs: Inputs, folder: Path | None) -> Inputs:
        """Each text of a pair is read by itself, and a text that comes again is read once."""
        changes = 1 + np.flatnonzero(np.diff(inputs.token_types & SECOND))
        starts = np.union1d(inputs.offsets, changes)
        texts = [text for text in np.split(inputs.tokens, starts) if len(text)]
        distinct = {text.tobytes(): text for text in texts}
        edges = np.cumsum([0, *map(len, distinct.values())])
        positions, forms = dict(zip(distinct, edges, strict=False)), list(ids)
        module = ELMo.from_config(trained.config, len(vocabulary))
        embedder = ELMoEmbedder(module, trained, None)
        words = ([forms[id_] for id_ in text.tolist()] for text in distinct.values())
        layers, done = scratch((edges[-1], *shape), folder), 0
        with Meter("reading", total=len(layers), visible=folder is not None) as meter:
            for found in embed_batches(embedder, words, "word", "all"):
                layers[done : (done := done + len(found.words))] = found.vectors
                if done:
                    meter.update(done, f"{done:,} words")
        rows = [positions[text.tobytes()] + np.arange(len(text)) for text in texts]
        return inputs._replace(tokens=np.concatenate(rows), vectors=layers)

    made = word_backbone(trained, task, config, ids_of, shape, ScalarMix(normalize=True))
    return made._replace(vectors=vectors, always_frozen=True)


@dataclasses.dataclass(frozen=True, eq=False)
class TextEncoder(MeanEncoder):
    """The last layer, over texts that stand between START and END. `ids` has the words so far."""

    module: ELMo
    vocabulary: Vocabulary
    ids: dict[str, int]

    @property
    def width(self) -> int:
        return self.module.dim

    def read(self, params: Params, rows: PackedRows, keys: RowKeys) -> Array:
        module: Any = self.module.bind({"params": params})
        forms = jnp.asarray(forms_of(self.module, self.vocabulary, list(self.ids)))
        words = module.encode(forms[rows.inputs.ravel()]).reshape(*rows.inputs.shape, -1)
        resets = jnp.stack([rows.inputs == START, rows.inputs[:, ::-1] == END])
        ahead, back = module.read(jnp.stack([words, words[:, ::-1]]), resets, keys=keys)[0][-1]
        return jnp.concatenate([ahead, back[:, ::-1]], axis=-1)


def embed_backbone(trained: Trained[ELMoConfig], task: Task, config: FinetuneConfig) -> Backbone:
    """Here the biLM itself trains, so that the result is an ELMo like any other."""
    vocabulary, ids = trained.vocabulary, dict[str, int]()

    def ids_of(texts: Sequence[str]) -> list[list[int]]:
        split = map(vocabulary.tokenizer, texts)
        return [[ids.setdefault(word, END + 1 + len(ids)) for word in words] for words in split]

    def encoder(options: ForwardOptions) -> TextEncoder:
        shape = dataclasses.replace(trained.config, dropout=options.dropout, dtype=options.dtype)
        return TextEncoder(ELMo.from_config(shape, len(vocabulary)), vocabulary, ids)

    made = text_backbone(trained, encoder, _EMBED, ids_of, ([START], [END]), (START, END))
    return made._replace(unused=("softmax",), looks_up_tokens=False)
