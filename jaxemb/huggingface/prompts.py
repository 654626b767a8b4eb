"""The prompts of published models whose own settings leave them out."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from jaxemb.huggingface.sentences import ABOUT
from jaxemb.huggingface.settings import ConfigFile
from jaxemb.io import hub
from jaxemb.trained import Prompts, Trained

CARD = "README.md"

_SIZES = ("small", "base", "large")
_E5 = {"query": "query: ", "document": "passage: ", "passage": "passage: "}
_BGE = {"query": "Represent this sentence for searching relevant passages: "}
_BGE_CHINESE = {"query": "为这个句子生成表示以用于检索相关文章："}
# By whole names, in lower case. Others with like names, such as e5's "instruct" ones, differ.
_KNOWN = {
    pattern.format(size): prompts
    for size in _SIZES
    for prompts, patterns in (
        (_E5, ("intfloat/e5-{}", "intfloat/e5-{}-v2", "intfloat/multilingual-e5-{}")),
        (_BGE, ("baai/bge-{}-en", "baai/bge-{}-en-v1.5")),
        (_BGE_CHINESE, ("baai/bge-{}-zh",)),
    )
    for pattern in patterns
}
_LIKE_E5 = re.compile(r"(?<![a-z0-9])e5(?![a-z0-9])", re.IGNORECASE)
_CARDS_OWN_NAME = re.compile(r"^model-index:\s+- name: (\S+)\s*$", re.MULTILINE)
_MOST_OF_A_CARD = 1 << 20

log = logging.getLogger(__name__)


def with_known_prompts(
    trained: Trained[Any], source: str | Path, folder: Path, stored: ConfigFile
) -> Trained[Any]:
    """They are added to its files too, so that its runs and exports record them."""
    pooling, about = trained.pooling, ConfigFile(folder / ABOUT, optional=True).values
    if pooling and any(pooling.prompts.texts.values()):
        return trained
    name = _hub_name(source, folder)
    if pooling and (prompts := _KNOWN.get(name.lower()) or _by_card(folder)):
        files = {**pooling.files, ABOUT: json.dumps(about | {"prompts": prompts}).encode()}
        return trained._replace(pooling=pooling._replace(prompts=Prompts(prompts), files=files))
    if _LIKE_E5.search(f"{name or folder.absolute().name} {stored.values.get('_name_or_path')}"):
        log.warning(
            "%s is named like E5, which needs prompts, but records none, so none are used. "
            'If its card asks for them, put {"prompts": {"query": "query: ", "document": '
            '"passage: "}} in the %s of its sentence-transformers folder.',
            *(source, ABOUT),
        )
    return trained


def _hub_name(source: str | Path, folder: Path) -> str:
    """That of `hf:NAME`, or of a folder in the Hub's cache."""
    if isinstance(source, str):
        return source.removeprefix(hub.PREFIX).partition("@")[0]
    cached = re.search(r"/models--([^/]+)--([^/]+)/snapshots/[^/]+$", folder.absolute().as_posix())
    return "/".join(cached.groups()) if cached else ""


def _by_card(folder: Path) -> dict[str, str] | None:
    """For a copy whose card both gives a known model's name as its own and quotes its prompts."""
    if not (folder / CARD).is_file():
        return None
    with (folder / CARD).open(encoding="utf-8", errors="replace") as file:
        own = _CARDS_OWN_NAME.search(card := file.read(_MOST_OF_A_CARD))
    for name, prompts in _KNOWN.items():
        is_named = own and name.endswith(f"/{own[1].lower()}")
        if is_named and all(text.strip() in card for text in prompts.values()):
            log.info("%s has the card of %s, so it takes that model's prompts.", folder, name)
            return prompts
    return None
