"""The object that `train`, `finetune` and `load` return."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxemb.api.benchmarks import with_texts
from jaxemb.api.export import export_model
from jaxemb.api.saving import Stored, save_model
from jaxemb.api.weights import Weights, ability, table_embedder
from jaxemb.data.passages import file_texts
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError, check_not_table, check_string
from jaxemb.evaluation.benchmarks import Files, ModelView, each_task_file, read_benchmarks
from jaxemb.evaluation.perplexity import LanguageModel, Reading
from jaxemb.evaluation.report.mistakes import ErrorAnalysis
from jaxemb.evaluation.report.plots import check_drawable, draw_senses
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.config import ColumnOptions
from jaxemb.finetuning.files.reading import ExamplesLike
from jaxemb.finetuning.predictor import Predictor
from jaxemb.inference import embedding
from jaxemb.inference.alignment import Text
from jaxemb.inference.embedding import Embedder, Layer
from jaxemb.inference.options import GenerationOptions
from jaxemb.inference.senses import Sense, find_uses, group_uses
from jaxemb.inference.words import Lexicon, Ratio, Words, ratio_rows
from jaxemb.io.fields import Fields, as_one
from jaxemb.io.paths import PathLike, display_name, local_path
from jaxemb.io.reading import Decoding
from jaxemb.io.records import token_of
from jaxemb.retrieval.dense import Encoder
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, count_parameters
from jaxemb.vectors.formats import checked_table
from jaxemb.vectors.queries import aligned, check_top, shared_words
from jaxemb.vectors.table import VectorTable, unit

if TYPE_CHECKING:
    from jaxemb.inference.transformer import Attention, Filler


log = logging.getLogger(__name__)


class Model(Words):
    """A run, a vector file or a published model. `model["king"]` is a vector; `in` tests a word.

    The words of GPT and BERT are their tokens, with the vectors that enter the first layer. Only
    `embed`, `similarity`, `senses` and WiC see context. ELMo's vectors are those of each word as a
    text by itself. It gives one for a word outside its vocabulary too, as do models of n-grams.

    `summary` tells how training ended (steps, loss, seconds, tokens_per_second and devices, and
    with held-out text valid_loss, best_step and more). It is None for a vector file or
    an unfinished run. After `finetune`, its `dev` has the scores on the dev file.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        about: Mapping[str, Any],
        summary: dict[str, Any] | None = None,
        weights: Weights | None = None,
        predictor: Predictor | None = None,
        metrics: Path | None = None,
    ) -> None:
        super().__init__(lexicon)
        self._about, self.summary, self._weights = about, summary, weights
        self._predictor, self._metrics = predictor, metrics
        self._home: str | None = None  # Where it is stored, which no run from it may replace.
        self._stored: Stored | None = None

    @classmethod
    def from_vectors(cls, words: Iterable[str] | Vocabulary, vectors: Any) -> Self:
        """A table of your own, to query, evaluate and export. `words` may be a vocabulary."""
        array = np.array(vectors, np.float32)
        if isinstance(words, Vocabulary):
            table = VectorTable(words.words, array, words.tokenizer, words.counts)
        else:
            table = VectorTable(list(words), array)
        if table.vectors.shape[:-1] != (len(table.words),):
            raise JaxembError(
                f"There are {len(table.words):,} words, and vectors of shape {table.vectors.shape}."
            )
        return cls(Lexicon(checked_table(table, "the given vectors")), {"model": "vectors"})

    def with_params(self, params: Params) -> "Model":
        """The same model with other parameters for its `flax()` module, such as `fit` gives."""
        _, old = ability(self._weights, "module", "with_params")
        import jax

        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, old.trained.params):
            raise JaxembError("params must have the names and shapes of those that flax() gives.")
        trained = old.trained._replace(params=jax.device_get(params), head=None)
        weights = Weights(old.model, lambda: trained, old.dtype)
        about = {"model": old.model, "parameters": count_parameters(params)}
        about |= {"format": self._about["format"]} if "format" in self._about else {}
        return Model(weights.lexicon(), about | {"dim": self.dim}, weights=weights)

    @property
    def dim(self) -> int:
        return self._about.get("dim") or self._lexicon.table.dim

    @property
    def vocabulary(self) -> Vocabulary:
        """Its tokenizer and ids, with which `jaxemb.data.prepare` reads text for its module."""
        return (
            self._weights.trained.vocabulary if self._weights else self._lexicon.listed.vocabulary()
        )

    def __deepcopy__(self, memo: Any) -> "Model":
        return self  # It never changes, and scikit-learn's `clone` would copy its weights.

    def __repr__(self) -> str:
        return f"<jaxemb.Model {self._about['model']}: {len(self):,} words x {self.dim}>"

    def info(self) -> dict[str, Any]:
        """model, dim, vocab_size and parameters, then whatever else the source records."""
        sizes = {"dim": self.dim, "vocab_size": len(self), "parameters": self.dim * len(self)}
        task = self._predictor.about() if self._predictor else {}
        return {"model": self._about["model"], **sizes, **task, **self._about}

    def align(self, target: "Model", *, restrict: int = 10_000) -> "Model":
        """These vectors, rotated into the space of `target`. Their cosines stay as they are.

        The rotation is fitted on the `restrict` commonest of the shared words, or all if it is 0.
        """
        tables = self._lexicon.to_search(), target._lexicon.to_search()
        rotated = aligned(*tables, shared_words(*tables, restrict))
        return Model(Lexicon(rotated), {"model": "vectors"})

    def similarity(self, a: Any, b: Any) -> Any:
        """The cosine similarity of words or texts.

        Args:
            a: A word or a text, a list of N of those, or their vectors [N, D].
            b: Likewise, with M of them.

        Returns:
            For two lists a matrix [N, M], in which a zero vector, such as that of a text with no
            known word, has 0. For one text and a list, a row of it. For two texts a float, which is
            NaN if either vector is zero.

        Example:
            >>> model.similarity("king", "queen")
            >>> model.similarity(["the king", "a river"], ["the queen", "a bank", "the sea"])
        """
        if not (_is_list(a) or _is_list(b)):
            texts = [token_of(a), token_of(b)]
            is_read = self._is_contextual or (
                self._lexicon.static and not all(t in self for t in texts)
            )
            vectors = self.embed(texts) if is_read else [*map(self._vector_of_text, texts)]
            first, second = unit(np.stack(vectors))
            return float(np.clip(first @ second, -1, 1)) if first.any() and second.any() else np.nan
        rows = self._unit_vectors(a)
        columns = rows if b is a else self._unit_vectors(b)
        if rows.shape[-1] != columns.shape[-1]:
            raise JaxembError(
                f"Vectors of {rows.shape[-1]} and of {columns.shape[-1]} values cannot be compared."
            )
        return np.clip(rows @ columns.T, -1, 1)

    def embed(
        self,
        texts: Iterable[Text],
        *,
        normalize: bool = False,
        pool: str | None = None,
        layer: Layer = -1,
        tokenizer: str | None = None,
        prompt: str | None = None,
    ) -> Any:
        """Turns texts into vectors.

        Args:
            texts: N raw texts or lists of words, in a list, a column or any other iterable.
            normalize: Whether to scale each vector to length 1. A zero vector stays zero.
            pool: "mean", "cls" or "sif" for a vector for each text, or "word" for one for each
                word. The default is the mean, unless a model of sentence-transformers has its own.
            layer: The layer to read, or "all", which adds an axis of layers before the last.
            tokenizer: What a word is, in place of the model's own rule.
            prompt: The name of what the model expects before a text: "query", "document" or one of
                its own. The first two add nothing for a model without prompts.

        Returns:
            A float32 array [N, D], or for `pool="word"` a list of N arrays [words, D].

        Example:
            >>> vectors = model.embed(["the river bank", "a bank loan"], normalize=True)
        """
        if isinstance(texts, str):
            raise JaxembError("embed takes a list of texts. For one text, pass [text].")
        check_not_table(texts, "The texts")
        embedder = self._embedder(tokenizer, prompt, counts_unknown=False)
        vectors = embedding.embed_texts(embedder, texts, pool, layer)
        if not normalize:
            return vectors
        return list(map(unit, vectors)) if pool == "word" else unit(vectors)

    def embed_file(
        self,
        file: PathLike,
        out: PathLike,
        *,
        normalize: bool = False,
        pool: str | None = None,
        layer: Layer = -1,
        tokenizer: str | None = None,
        prompt: str | None = None,
        text_field: Fields | None = None,
        encoding: str = "utf-8",
        lenient: bool = False,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """Embeds each line of `file` into the npz file `out`, and returns what was counted.

        A blank line is a text too, so that rows and lines stay aligned.
        """
        texts = file_texts(path := local_path(file), Decoding(encoding, lenient), text_field)
        batches = embedding.embed_batches(self._embedder(tokenizer, prompt), texts, pool, layer)
        if normalize:
            batches = (found._replace(vectors=unit(found.vectors)) for found in batches)
        name, out, by_word = display_name(path), local_path(out), pool == "word"
        return embedding.write_embeddings(batches, name, out, by_word=by_word, overwrite=overwrite)

    def predict(
        self,
        examples: ExamplesLike,
        *,
        top: int | None = None,
        out: PathLike | None = None,
        encoding: str = "utf-8",
        lenient: bool = False,
        overwrite: bool = False,
        **columns: Any,
    ) -> Any:
        """Labels new examples with a fine-tuned model. Any labels that they have are ignored.

        Args:
            examples: A file, a data frame, or a list of texts, pairs, word lists or dicts.
            top: How many of the likeliest labels to list, with their scores, under `top`.
            out: A .csv, .tsv, .jsonl or .parquet file to write as the input is read. It has the
                input's rows and columns, then `predicted`, `score` and any runners-up.
            encoding: That of the file.
            lenient: Whether to leave a bad row without a prediction, and keep invalid bytes.
            overwrite: Whether to replace `out`.
            **columns: `text_columns`, `label_column` and `header`, for a file that needs them, and
                `data_dir` for "tfds:NAME[:SPLIT]".

        Returns:
            A dict for each row, with its `id` if it has one, its label, tags or answer, and its
            `score`. With `out`, one dict of what was written: `out`, `rows`, `empty` and `columns`.

        Example:
            >>> classifier.predict(["My card has not arrived."], top=2)
            >>> classifier.predict("test.tsv", out="answers.csv")
        """
        path, decoding = None if out is None else local_path(out), Decoding(encoding, lenient)
        return self._task_head("predict").predict(examples, decoding, columns, top, path, overwrite)

    def errors(
        self,
        examples: ExamplesLike,
        *,
        html: PathLike | None = None,
        all_rows: bool = False,
        encoding: str = "utf-8",
        lenient: bool = False,
        overwrite: bool = False,
        **columns: Any,
    ) -> ErrorAnalysis:
        """Finds what a fine-tuned model gets wrong: its worst labels, confusions and mistakes.

        Args:
            examples: Labelled examples, in any form that `finetune` takes. Of the training file of
                a run without `dev`, only the held-out examples are analysed.
            html: A page to write, with the confusion matrix and the examples behind each cell.
            all_rows: Whether to analyse all of that training file, as when seeking wrong labels.
            encoding: That of the file.
            lenient: Whether to skip and count bad rows, and keep invalid bytes.
            overwrite: Whether to replace `html`.
            **columns: As for `predict`.

        Returns:
            A dict that prints as a short report.

        Example:
            >>> found = classifier.errors("test.tsv", html="errors.html")
            >>> found["confusions"][:3]
        """
        from jaxemb.evaluation.report import mistakes_page, page

        if path := html is not None and local_path(html):
            page.check_writable(path, overwrite=overwrite, flag="--html")
        head = self._task_head("errors")
        found = head.errors(examples, Decoding(encoding, lenient), columns, all_rows)
        if path:
            mistakes_page.write_page(found, path, overwrite=overwrite)
        return found

    def evaluate(
        self,
        *,
        similarity: Files = (),
        analogy: Files = (),
        wic: Files = (),
        wic_train: PathLike | None = None,
        perplexity: CorpusLike | None = None,
        masked: CorpusLike | None = None,
        task_data: ExamplesLike | Files | None = None,
        sts: ExamplesLike | Files | None = None,
        retrieval: Files = (),
        mode: str | None = None,
        valid: CorpusLike | None = None,
        restrict: int = 30_000,
        stride: int | None = None,
        text_field: Fields | None = None,
        encoding: str = "utf-8",
        lenient: bool = False,
        **columns: Any,
    ) -> list[Score]:
        """Scores the vectors on each file, ignoring case, and a language model on a corpus.

        Analogies are asked and answered among the first `restrict` words, or all if it is 0.
        The threshold for `wic` is chosen on `wic_train`, or else by cross-validation.
        `stride` is the step between GPT's windows. `masked` is text for BERT's own two tasks.
        `task_data` has labelled examples for a fine-tuned model, with `columns` as in `predict`.
        `sts` has pairs of texts with ratings. `retrieval` is "FOLDER[:SPLIT]" in BEIR's layout,
        which is searched in `mode`: "dense" by default, "hybrid" or "bm25".
        `valid` is held-out text, in which the first half of each text is to find its second half.
        In a list of files, each is scored apart. A list within it is one corpus.
        """
        chosen = ColumnOptions.from_options(columns)
        reading = Reading(encoding, lenient, as_one(text_field), chosen.data_dir)
        given = read_benchmarks(
            similarity,
            analogy,
            wic,
            wic_train,
            perplexity,
            masked,
            restrict,
            stride,
            reading,
            valid,
        )
        given, labelled = with_texts(given, sts, retrieval, mode, chosen), each_task_file(task_data)
        if not (given.files or given.corpora or given.collections or labelled):
            raise JaxembError(
                "Nothing to evaluate. Give --similarity, --analogy, --wic, --sts, --perplexity, "
                "--valid or --task-data a file, or --retrieval a folder."
            )
        # These come first, since a model may be unable to do them.
        rows, decoding = [], Decoding(encoding, lenient)
        for examples in labelled:
            rows += self._task_head("--task-data").score(examples, decoding, columns)
        rows += given.score_corpora(self._view())
        return [*given.score_files(self._view()), *rows]

    def senses(
        self,
        word: str,
        sentences: PathLike | Iterable[Text],
        *,
        groups: int | None = None,
        layer: int | None = None,
        plot: PathLike | None = None,
        text_field: Fields | None = None,
        encoding: str = "utf-8",
        lenient: bool = False,
        overwrite: bool = False,
    ) -> list[Sense]:
        """Groups by meaning those `sentences` that hold `word`: a list, or a file's lines.

        Without `groups`, their number is chosen too. `plot` names an SVG file to draw them in.
        """
        if picture := plot is not None and local_path(plot):
            check_drawable(picture, overwrite=overwrite)
        uses = find_uses(word, sentences, Decoding(encoding, lenient), as_one(text_field))
        if not self._is_contextual:
            log.warning(
                "This model gives a word one vector whatever it means, so there is one group. "
                "ELMo, GPT and BERT can tell meanings apart."
            )
            groups = 1
        found, vectors = group_uses(self._embedder(), uses, groups=groups, layer=layer)
        if picture:
            draw_senses(found, vectors, picture, overwrite=overwrite)
        return found

    def generate(
        self,
        prompt: str | Iterable[str],
        *,
        stream: Callable[[str], object] | None = None,
        **options: Any,
    ) -> Any:
        """A language model's continuation of `prompt`, without the prompt, or a list for a list.

        The options are max_tokens, temperature, top_k, top_p, beams and seed. With none of those
        that concern sampling, the likeliest token is taken each time. `stream` is called with each
        new piece of one prompt's continuation.
        """
        checked = GenerationOptions.from_options(options)
        check_not_table(prompt, "The prompts")
        several = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes)
        if several and stream:
            raise JaxembError("Only one prompt can be streamed.")
        decoder, weights = ability(self._weights, "decoder", "generate")
        from jaxemb.inference.generation import generate, subword_codec, word_codec

        trained, module = weights.trained, weights.module
        prompts: list[Any] = list(prompt) if several else [prompt]
        codec_of = subword_codec if weights.read_subwords else word_codec
        codec = codec_of(trained.vocabulary, module.vocab_size)
        texts = generate(decoder(module), weights.decoder_params, codec, prompts, checked, stream)
        return texts if several else texts[0]

    def fill_mask(self, text: str, top: int = 5) -> "list[list[Filler]]":
        """For each [MASK] in `text`, BERT's likeliest tokens as (token, score)."""
        check_top(top)
        check_string(text, "The text")
        fill, weights = ability(self._weights, "fill_masks", "fill-mask")
        return fill(weights.on_device, text, top)

    def attention(self, text: str) -> "Attention":
        """GPT's or BERT's `tokens` for a text, and its `weights` [layer, head, from, to]."""
        attention, weights = ability(self._weights, "attention", "attention")
        return attention(weights.module, weights.on_device, text)

    def flax(self) -> tuple[Any, dict[str, Any]]:
        """The Flax module and its variables, for `module.apply(variables, ...)`.

        A vector file's is an `nn.Embed`. Dropout takes `deterministic=False` and the RNG "dropout".
        """
        if self._weights and self._weights.spec.module:
            return self._weights.module, {"params": self._weights.on_device.params}
        import flax.linen as nn
        import jax

        table = jax.device_put(self.vectors)
        return nn.Embed(*table.shape), {"params": {"embedding": table}}

    def ratios(self, a: str, b: str, probes: Iterable[str]) -> list[Ratio]:
        """GloVe's P(k | a), P(k | b) and their ratio for each probe k, counted and fitted."""
        probes = [probes] if isinstance(probes, str) else list(probes)
        shares, weights = ability(self._weights, "context_shares", "ratios")
        unknown = self._lexicon.unknown(probes) if probes[1:] else []
        probes = [probe for probe in probes if probe not in unknown]
        first, second, *rows = map(self._lexicon.listed.row, (a, b, *probes))
        words = [self._lexicon.listed.words[row] for row in rows]
        return ratio_rows(words, shares(weights.trained, [first, second])[..., rows])

    def save(self, folder: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the whole model to a folder, which `jaxemb.load` and every command can open.

        A model that was trained without `out` lives only as long as its variable, so save one that
        is worth keeping. For other tools' formats, see `export`.

        Args:
            folder: A new or empty folder on this machine.
            overwrite: Whether to replace a model of the same kind there.

        Returns:
            The folder.

        Example:
            >>> again = jaxemb.load(model.save("runs/kept"))
        """
        path, is_published = local_path(folder), "format" in self._about
        parts = self._lexicon, self._weights, self._stored
        save_model(*parts, path, is_published=is_published, overwrite=overwrite)
        return path

    def export(
        self,
        out: PathLike,
        format: str | None = None,
        *,
        corpus: CorpusLike | None = None,
        lenient: bool = False,
        overwrite: bool = False,
        **options: Any,
    ) -> Path:
        """Writes the vectors for another tool, or with "hf" or "elmo" the whole model.

        Without `format`, the suffix of `out` decides. A contextual model gives each word its mean
        over `corpus`, or else its vector as a text by itself. `options` are the command's flags.
        """
        options |= {"lenient": lenient, "overwrite": overwrite}
        return export_model(self._lexicon, self._weights, out, format, corpus, **options).path

    @property
    def _is_contextual(self) -> bool:
        return bool(self._weights and self._weights.are_contextual)

    def _unit_vectors(self, given: Any) -> np.ndarray:
        """[D] for one text or vector, and [N, D] for several."""
        if not _is_list(given):
            return self._unit_vectors([given])[0]
        check_not_table(given, "The texts")
        if getattr(getattr(given, "dtype", None), "kind", "") == "f":
            return unit(np.asarray(given))
        vectors = self.embed(texts := list(map(token_of, given)))
        if not (self._is_contextual or self._lexicon.static):  # A listed word is never cut up.
            words = [n for n, text in enumerate(texts) if text in self]
            vectors[words] = self[[texts[n] for n in words]]
        return unit(vectors)

    def _embedder(
        self,
        tokenizer: str | None = None,
        prompt: str | None = None,
        *,
        counts_unknown: bool = True,
    ) -> Embedder:
        if self._weights and self._is_contextual:
            return self._weights.embedder(tokenizer, prompt)
        return table_embedder(self._lexicon, tokenizer, prompt, counts_unknown=counts_unknown)

    def _encoder(self) -> Encoder:
        """The one place where search embeds queries, and the one where it embeds documents."""
        pooling = self._weights.trained.pooling if self._weights and self._is_contextual else None
        queries, documents = (
            self._embedder(prompt=name, counts_unknown=False) for name in ("query", "document")
        )
        limited = pooling or self._lexicon.static
        return Encoder(
            queries=lambda texts: queries(texts, None, -1).vectors,
            documents=lambda texts: embedding.embed_batches(documents, texts, None, -1),
            tokens=self._lexicon.listed.text_tokenizer.split,
            max_tokens=limited.max_tokens if limited else None,
            is_sentence_model=bool(pooling),
        )

    def _task_head(self, asked: str) -> Predictor:
        if not self._predictor:
            raise JaxembError(
                f"{asked} needs a run of `finetune`, or a BERT that was published with a head for "
                f"one task. This {self._about['model']} model has no such head, and gives vectors: "
                "see `embed`, and `evaluate --sts` or `--retrieval`."
            )
        return self._predictor

    def _language_model(self, kind: str) -> LanguageModel:
        name = "masked_scorer" if kind == "masked" else "scorer"
        scorer, weights = ability(self._weights, name, f"--{kind}")
        spec = weights.spec
        trained = weights.for_scoring
        return LanguageModel(weights.model, trained, scorer, spec.encode, spec.with_stride)

    def _view(self) -> ModelView:
        """All that `compare` and evaluation may know of it."""
        abilities = self._embedder, self._language_model, self.attention
        return ModelView(
            self._lexicon, self._is_contextual, *abilities, self._metrics, self._encoder
        )


def _is_list(texts: Any) -> bool:
    return isinstance(texts, Iterable) and not isinstance(texts, str | bytes)
