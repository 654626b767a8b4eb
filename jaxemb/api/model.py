"""The object that `train`, `finetune` and `load` return."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxemb.api.benchmarks import with_texts
from jaxemb.api.describing import facts_of
from jaxemb.api.export import export_model
from jaxemb.api.saving import Stored, save_model
from jaxemb.api.weights import Weights, ability, table_embedder
from jaxemb.data.passages import file_texts
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError, check_not_table, check_string, check_top
from jaxemb.evaluation.benchmarks import Files, ModelView, each_task_file, read_benchmarks
from jaxemb.evaluation.perplexity import LanguageModel, Reading
from jaxemb.evaluation.report.mistakes import ErrorAnalysis
from jaxemb.evaluation.report.plots import check_drawable, draw_senses
from jaxemb.evaluation.report.shown import Scores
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
from jaxemb.results import Described
from jaxemb.retrieval.dense import Encoder
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, count_parameters
from jaxemb.vectors.formats import checked_table
from jaxemb.vectors.queries import aligned, shared_words
from jaxemb.vectors.table import VectorTable, unit

if TYPE_CHECKING:
    from jaxemb.inference.transformer import Attention, Filler


log = logging.getLogger(__name__)


class Model(Words, Described):
    """A trained model, a vector file or a published model.

    `train`, `finetune`, `load` and `Model.from_vectors` make one. `model["king"]` is a word's
    vector [D], and a list of N words gives [N, D]. `in` tests a word, and `len` counts them.

    The words of GPT and BERT are their tokens, with the vectors that enter the first layer. Only
    `embed`, `similarity`, `senses` and WiC see context. ELMo's vectors are those of each word as a
    text by itself. It gives one for a word that is out of vocabulary too, as do models of n-grams.

    Attributes:
        summary: A dict of how training ended, or None for a vector file or an unfinished run. It
            has `steps`, `loss` (the mean over the last epoch), `seconds`, `tokens_per_second` and
            `devices`. A validation set adds `best_step` and scores such as `valid_loss`,
            `valid_perplexity` or `valid_mrr`. With `init` as well, `before` and `after` have the
            scores of step 0 and of the checkpoint that was kept. `new_parts` names any parts that
            `init` lacked, and `init` has the overlap of the vocabularies as `old_words`,
            `old_words_seen`, `new_words` and the old words' `share_of_tokens`. After `finetune`,
            `dev` has the validation scores as rows of `evaluate`, `examples` and `cut` count the
            training examples and those that were truncated, and `temperature` is that of any
            calibration.

    Example:
        >>> model = jaxemb.load("runs/w2v")
        >>> "king" in model, model["king"].shape == (model.dim,)
        (True, True)
        >>> model.summary["loss"]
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
        """Makes a model of your own table of vectors, to query, evaluate and export.

        Args:
            words: V words, or the `vocabulary` of a corpus or a model.
            vectors: Their vectors [V, D], which are copied.

        Returns:
            A `Model`.

        Example:
            >>> jaxemb.Model.from_vectors(["ice", "steam"], [[1, 0, 0], [1, 1, 0]])
            <jaxemb.Model vectors: 2 words x 3>
        """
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
        """Makes the same model with other parameters, such as `jaxemb.training.fit` gives.

        Args:
            params: A tree with the names and shapes of the "params" that `flax` gives.

        Returns:
            A new `Model`, without any task's head. It can generate, embed, be evaluated and be
            exported.

        Example:
            >>> import jax
            >>> module, variables = gpt.flax()
            >>> shrunk = gpt.with_params(jax.tree.map(lambda x: 0.9 * x, variables["params"]))
        """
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
        """The length D of each vector.

        Example:
            >>> model.dim == len(model["king"])
            True
        """
        return self._about.get("dim") or self._lexicon.table.dim

    @property
    def vocabulary(self) -> Vocabulary:
        """The tokenizer and ids, with which `jaxemb.data.prepare` reads text for this model.

        It has `words`, `counts` and `ids`, a dict from word to id.

        Example:
            >>> corpus = jaxemb.data.prepare("corpus.txt", vocabulary=gpt.vocabulary)
        """
        return (
            self._weights.trained.vocabulary if self._weights else self._lexicon.listed.vocabulary()
        )

    def __deepcopy__(self, memo: Any) -> "Model":
        return self  # It never changes, and scikit-learn's `clone` would copy its weights.

    def __repr__(self) -> str:  # Runs record it as the name of their source.
        return f"<jaxemb.Model {self._about['model']}: {len(self):,} words x {self.dim}>"

    def info(self) -> dict[str, Any]:
        """Describes the model.

        Returns:
            A dict with `model`, `dim`, `vocab_size` and `parameters`, and whatever else the source
            records. A run adds `finished` and `config`, and a fine-tuned one adds `task`, `labels`,
            `max_length` and `source`.

        Example:
            >>> classifier.info()["task"]
            'classify'
        """
        sizes = {"dim": self.dim, "vocab_size": len(self), "parameters": self.dim * len(self)}
        task = self._predictor.about() if self._predictor else {}
        return {"model": self._about["model"], **sizes, **task, **self._about}

    def align(self, target: "Model", *, restrict: int = 10_000) -> "Model":
        """Rotates these vectors into the space of another model, by orthogonal Procrustes.

        Args:
            target: The model whose space is wanted.
            restrict: How many of the commonest shared words the rotation is fitted on, or 0 for
                all.

        Returns:
            A new `Model` of vectors. The cosine similarities among them are unchanged.

        Example:
            >>> aligned = model.align(jaxemb.load("runs/w2v"))
        """
        tables = self._lexicon.to_search(), target._lexicon.to_search()
        rotated = aligned(*tables, shared_words(*tables, restrict))
        return Model(Lexicon(rotated), {"model": "vectors"})

    def similarity(self, a: Any, b: Any = None) -> Any:
        """The cosine similarity of words or texts.

        Args:
            a: A word or a text, a list of N of those, or their vectors [N, D].
            b: Likewise, with M of them. Without it, a list is compared with itself.

        Returns:
            For two lists a matrix [N, M], in which a zero vector, such as that of a text with no
            known word, has 0. For one text and a list, a row of it. For two texts a float, which is
            NaN if either vector is zero.

        Example:
            >>> model.similarity("king", "queen")
            >>> model.similarity(["the king", "a river"], ["the queen", "a bank", "the sea"]).shape
            (2, 3)
        """
        b = a if b is None and _is_list(a) else b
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
            >>> vectors.shape == (2, model.dim)
            True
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
        """Embeds each line of a file into an npz file, without holding all the vectors in memory.

        Args:
            file: A text on each line. A blank line is a text too, so that rows and lines stay
                aligned.
            out: The npz file. It has `embeddings` [N, D] and each text's number of words as
                `lengths` [N]. With `pool="word"`, `embeddings` has a row for each word, as do
                `words` and `known`.
            normalize: As for `embed`.
            pool: As for `embed`.
            layer: As for `embed`.
            tokenizer: As for `embed`.
            prompt: As for `embed`.
            text_field: The field or fields of a record that hold its text.
            encoding: That of the file.
            lenient: Whether to keep invalid bytes as escapes.
            overwrite: Whether to replace `out`.

        Returns:
            A dict with `out`, the `shape` of the embeddings, and the numbers of `texts`, of
            `words`, of `unknown` words and of texts that were `cut` for their length.

        Example:
            >>> sorted(model.embed_file("texts.txt", "texts.npz"))
            ['cut', 'out', 'shape', 'texts', 'unknown', 'words']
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
            An `ErrorAnalysis`, which is a dict that prints as a short report. It has these keys.

            - `examples` and `predictions` count them. In tagging, a prediction is one word's tag.
            - `accuracy`, `confidence` and `ece` are the share that are right, their mean score,
              and the expected calibration error over 15 bins, which `reliability` lists.
            - `labels` has each `label` with its `precision`, `recall`, `f1` and `support`, the
              worst first.
            - `confusions` has each confused pair as `truth`, `predicted` and `count`, the
              commonest first.
            - `mistakes` has each wrong prediction's `place`, `text`, `truth`, `predicted` and
              `score`, the most confident first.
            - `abstention` has the `coverage` and `accuracy` of the predictions whose score
              reaches each `threshold`.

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
        """Scores the model on benchmarks.

        A benchmark may be a list of files, each of which is scored apart. A list within that list
        is one corpus. The word benchmarks ignore case.

        Args:
            similarity: Pairs of words with ratings, such as WordSim-353.
            analogy: Analogy questions, such as word2vec's questions-words.txt.
            wic: Word in Context pairs.
            wic_train: The pairs on which the threshold for `wic` is chosen. By default it is chosen
                by cross-validation.
            perplexity: Text for a language model to predict.
            masked: Text for BERT's masked-token and next-sentence tasks.
            task_data: Labelled examples for a fine-tuned model.
            sts: Pairs of texts with ratings.
            retrieval: "FOLDER[:SPLIT]" in BEIR's layout.
            mode: How `retrieval` is searched, which is "dense" (the default), "hybrid" or "bm25".
            valid: Held-out text, in which the first half of each text is to find its second half.
            restrict: Analogies are asked and answered among this many first words, or all if it is
                0.
            stride: The step between GPT's windows, for `perplexity`.
            text_field: The field or fields of a record that hold its text.
            encoding: That of the files.
            lenient: Whether to keep invalid bytes as escapes, and skip bad records.
            **columns: As for `predict`.

        Returns:
            `Scores`, a list that prints as a table. Each `Score` in it is a dict with these keys.

            - `file`, `metric` and `score`, which is None if it is undefined.
            - `covered` and `total` count the items that were scored and all of them. Perplexity is
              over all tokens, and scores one that is not covered as `<unk>`.
            - `sections`, where there are any, has each `section` with its own `score`, `covered`
              and `total`.
            - GPT's perplexity adds `context` and `stride`, and retrieval adds `mode`. WiC adds
              `layer`, `threshold` and `chosen_on`, and `task_data` adds how many examples were
              `cut`.

        Example:
            >>> [row] = model.evaluate(similarity="wordsim353.tsv")
            >>> row["file"], row["metric"]
            ('wordsim353.tsv', 'spearman')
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
        return Scores([*given.score_files(self._view()), *rows])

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
        """Groups the uses of a word by meaning. A model that ignores context gives one group.

        Args:
            word: The word. Only its first use in each sentence counts.
            sentences: A list of texts, or a file with one on each line.
            groups: How many groups to make. By default it is the number with the best silhouette.
            layer: The layer to read. By default it is the last, or in a model of four or more
                layers the one before.
            plot: An SVG file in which to draw the first two principal components.
            text_field: The field or fields of a record that hold its text.
            encoding: That of the file.
            lenient: Whether to keep invalid bytes as escapes, and skip bad records.
            overwrite: Whether to replace `plot`.

        Returns:
            A `Sense` for each sentence that holds the word. It is a dict with the `sentence`, its
            `index` from 0, the word's `start` and `end` in it, its `group`, of which 0 is the
            largest, and as `score` its cosine similarity to the group's mean.

        Example:
            >>> uses = bert.senses("bank", ["a bank loan", "the sea", "the bank of a river"])
            >>> sorted((use["index"], use["start"], use["end"]) for use in uses)
            [(0, 2, 6), (2, 4, 8)]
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
        """Continues a text with GPT or the NNLM.

        Args:
            prompt: A text, or a list of them.
            stream: A function to call with each new piece of one prompt's continuation.
            **options: `max_tokens`, `temperature`, `top_k`, `top_p`, `beams` and `seed`. With none
                of those that concern sampling, decoding is greedy.

        Returns:
            The continuation without the prompt, or a list of them for a list.

        Example:
            >>> gpt.generate("the king", max_tokens=5, temperature=0.8)
        """
        checked = GenerationOptions.from_options(options)
        check_not_table(prompt, "The prompts")
        several = _is_list(prompt)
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
        """Finds BERT's likeliest tokens for each mask in a text.

        Args:
            text: A text with one `[MASK]` or more.
            top: How many tokens to give for each.

        Returns:
            For each mask, a list of `Filler` tuples with the `token` and its probability as
            `score`, the likeliest first.

        Example:
            >>> [fillers] = bert.fill_mask("the [MASK] sat", top=3)
            >>> len(fillers)
            3
        """
        check_top(top)
        check_string(text, "The text")
        fill, weights = ability(self._weights, "fill_masks", "fill-mask")
        return fill(weights.on_device, text, top)

    def attention(self, text: str) -> "Attention":
        """Gives the attention weights of GPT or BERT on a text.

        Args:
            text: Raw text.

        Returns:
            An `Attention` tuple of the T `tokens` and the `weights` [layers, heads, T, T].
            `weights[layer, head, i, j]` is the share of token i's attention that token j gets.

        Example:
            >>> tokens, weights = bert.attention("the cat sat")
            >>> weights.shape[2:] == (len(tokens), len(tokens))
            True
        """
        attention, weights = ability(self._weights, "attention", "attention")
        return attention(weights.module, weights.on_device, text)

    def flax(self) -> tuple[Any, dict[str, Any]]:
        """Gives the Flax module and its variables, for `module.apply(variables, ...)`.

        Dropout is off unless `apply` gets `deterministic=False` and `rngs={"dropout": key}`.

        Returns:
            The module, and a dict with its "params". For a retriever or a vector file, it is an
            `nn.Embed`.

        Example:
            >>> import numpy as np
            >>> module, variables = model.flax()
            >>> module.apply(variables, np.array([0, 1, 2])).shape == (3, model.dim)
            True
        """
        if self._weights and self._weights.spec.module:
            return self._weights.module, {"params": self._weights.on_device.params}
        import flax.linen as nn
        import jax

        table = jax.device_put(self.vectors)
        return nn.Embed(*table.shape), {"params": {"embedding": table}}

    def ratios(self, a: str, b: str, probes: Iterable[str]) -> list[Ratio]:
        """Gives the ratios of co-occurrence probabilities from which GloVe is derived.

        Args:
            a: A word of a GloVe run.
            b: The word to contrast it with.
            probes: The context words k. Of several, any that are out of vocabulary are left out.

        Returns:
            A `Ratio` for each probe. It is a dict with the `word`, the probabilities by the
            corpus's `counts`, and those that the `model` has fitted. Each of the two has P(k | a)
            as `given_a`, P(k | b) as `given_b`, and their `ratio`, which is None if its divisor is
            0.

        Example:
            >>> glove = jaxemb.train("glove", "corpus.txt")
            >>> solid, gas = glove.ratios("ice", "steam", ["solid", "gas"])
            >>> list(solid["counts"])
            ['given_a', 'given_b', 'ratio']
        """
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
        """Writes the vectors, or the whole model, for another tool.

        Args:
            out: The file or folder to write.
            format: "word2vec", "word2vec-binary", "glove", "npz", "safetensors" or "projector" for
                a table of vectors, or "hf", "sentence-transformers", "model2vec" or "elmo" for a
                model. By default the suffix of `out` decides.
            corpus: Text over which a contextual model averages each word's vectors. Without it,
                each word is embedded as a text by itself.
            lenient: Whether to carry on past invalid bytes and bad records.
            overwrite: Whether to replace `out`.
            **options: The command's other flags, with underscores, such as `dim` and `dtype`.

        Returns:
            The path that was written.

        Example:
            >>> model.export("vectors.bin").name
            'vectors.bin'
        """
        options |= {"lenient": lenient, "overwrite": overwrite}
        return export_model(self._lexicon, self._weights, out, format, corpus, **options).path

    def _facts(self) -> dict[str, str]:
        return facts_of(self.info(), self.summary)

    @property
    def _is_contextual(self) -> bool:
        return bool(self._weights and self._weights.are_contextual)

    def _unit_vectors(self, given: Any) -> np.ndarray:
        """[D] for one text or vector, and [N, D] for several."""
        if not _is_list(given):
            return self._unit_vectors([given])[0]
        check_not_table(given, "The texts")
        given = given if hasattr(given, "dtype") else list(given)
        first = given[0] if isinstance(given, list) and given else given
        if getattr(first, "ndim", 0) and getattr(first.dtype, "kind", "") == "f":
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
