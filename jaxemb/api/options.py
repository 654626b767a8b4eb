"""The options of `compare` and `prepare`, apart from them so that `--help` imports no NumPy."""

from dataclasses import dataclass

from jaxemb.config import DATA_DIR_HELP, TEXT_FIELD_HELP, TOKENIZER_HELP, Settings, setting
from jaxemb.finetuning.config import ColumnOptions


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ColumnOptions):
    task: str = setting(
        "classify",
        "what the labels of --task-data are",
        choices=("classify", "entail", "similarity"),
    )
    probe_examples: int = setting(5000, "use at most this many of them", minimum=10)
    report_words: int = setting(
        5000, "the commonest words, whose neighbours the report holds", minimum=1, maximum=100_000
    )
    sense_word: str | None = setting(None, "the word whose senses it shows (default: bank or 苹果)")
    sense_file: str | None = setting(None, "sentences that hold that word, one on each line")
    sentence: str | None = setting(None, "the text whose attention it shows (default: on a robot)")


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(Settings):
    """All but the first three are settings of `train`, with the same defaults."""

    model: str = setting("word2vec", "the one to train; all but gpt and bert share their tokens")
    preset: str | None = setting(None, "that of gpt or bert, for the size of its vocabulary")
    workers: int | None = setting(
        None, "processes that cut words (default: one for each core)", minimum=1, maximum=1024
    )

    tokenizer: str | None = setting(None, f"{TOKENIZER_HELP} (default: the model's)")
    max_vocab: int | None = setting(None, "tokens in a new tokenizer of gpt or bert", minimum=2)
    min_count: int | None = setting(None, "leave out of that what is rarer than this", minimum=0)
    lowercase: bool | None = setting(None, "lower-case the text for gpt or bert")
    documents: str | None = setting(None, "what ends one for gpt", choices=("blank-lines", "files"))
    text_field: str | None = setting(None, TEXT_FIELD_HELP)
    token_separator: str | None = setting(None, "what parts ready-made tokens")
    encoding: str = setting("utf-8", "the corpus's text encoding")
    data_dir: str | None = setting(None, DATA_DIR_HELP)
    lenient: bool = setting(False, "keep invalid bytes as escapes, and skip bad records")
