"""The settings of `compare`. Importing them needs no NumPy."""

from dataclasses import dataclass

from jaxemb.config import setting
from jaxemb.tasks.config import ColumnOptions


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
