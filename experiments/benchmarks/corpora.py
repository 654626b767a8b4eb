"""Prepares the benchmarks' text. Each function returns the file for jaxemb and for its peer."""

import re
from pathlib import Path

from jaxemb.files.reading import Decoding, read_lines
from jaxemb.text.tokenizers import get_tokenizer


def english(raw: Path, folder: Path) -> tuple[Path, Path]:
    """Both read the same file in text8's style: a to z and spaces, a paragraph on each line."""
    path = folder / "english.txt"
    with path.open("wb") as file:
        for line in read_lines(raw, Decoding()):
            if words := re.findall(rb"[a-z]+", line.encode().lower()):
                file.write(b" ".join(words) + b"\n")
    return path, path


def chinese(tagged: Path, folder: Path) -> tuple[Path, Path]:
    """Strips `word/POS` text of its tags and spaces, so that jaxemb has to segment it.

    gensim cannot segment, so it is handed the same words ready-made, outside its time.
    """
    raw, segmented = folder / "chinese.txt", folder / "chinese-segmented.txt"
    lines = [
        "".join(token.rpartition("/")[0] or token for token in line.split())
        for line in read_lines(tagged, Decoding())
    ]
    tokenizer = get_tokenizer("words")
    raw.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    segmented.write_text("".join(" ".join(tokenizer(line)) + "\n" for line in lines), "utf-8")
    return raw, segmented
