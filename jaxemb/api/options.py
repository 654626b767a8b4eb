"""The options of `compare` and `prepare`, apart from them so that `--help` imports no NumPy."""

from dataclasses import dataclass

from jaxemb.config import (
    DATA_DIR_HELP,
    LENIENT_HELP,
    TEXT_FIELD_HELP,
    TOKENIZER_HELP,
    Settings,
    setting,
)
from jaxemb.finetuning.config import ColumnOptions


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ColumnOptions):
    task: str = setting(
        "classify",
        "the kind of task in --task-data",
        choices=("classify", "entail", "similarity"),
    )
    probe_examples: int = setting(5000, "train the linear probe on at most N examples", minimum=10)
    report_words: int = setting(
        5000,
        "number of frequent words whose neighbours the report can show; each thousand adds about "
        "100 kB for a model",
        minimum=1,
        maximum=100_000,
    )
    sense_word: str | None = setting(
        None, "the word whose senses the report shows (default: bank or 苹果)"
    )
    sense_file: str | None = setting(
        None, "sentences that contain --sense-word, one on each line; 200 are used"
    )
    sentence: str | None = setting(
        None,
        "the sentence, of up to 64 tokens, whose attention the report shows (default: a built-in "
        "one)",
    )


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(Settings):
    """All but the first three are settings of `train`, with the same defaults."""

    model: str = setting(
        "word2vec",
        "the model that will train on the result; all but gpt and bert can share one prepared "
        "corpus",
    )
    preset: str | None = setting(None, "the preset of gpt or bert, which sets the vocabulary size")
    workers: int | None = setting(
        None,
        "number of processes that tokenise (default: one for each CPU core)",
        minimum=1,
        maximum=1024,
    )

    tokenizer: str | None = setting(None, f"{TOKENIZER_HELP} (default: the model's)")
    max_vocab: int | None = setting(
        None, "for gpt or bert, the maximum vocabulary size of a new tokenizer", minimum=2
    )
    min_count: int | None = setting(
        None,
        "for gpt or bert, leave tokens that occur fewer than N times out of a new tokenizer",
        minimum=0,
    )
    lowercase: bool | None = setting(None, "for gpt or bert, lower-case the text")
    documents: str | None = setting(
        None,
        "for gpt, whether blank lines end a document, or only the end of a file does",
        choices=("blank-lines", "files"),
    )
    text_field: str | None = setting(None, TEXT_FIELD_HELP)
    token_separator: str | None = setting(
        None, "the character between tokens in text that is already tokenised"
    )
    encoding: str = setting("utf-8", "text encoding of the corpus")
    data_dir: str | None = setting(None, DATA_DIR_HELP)
    lenient: bool = setting(False, LENIENT_HELP)
