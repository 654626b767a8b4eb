"""A tokenizer of the `tokenizers` library, with the roles of its special tokens."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import decoders, normalizers, processors

# Each role, as transformers names it, with its usual spellings. Ours is the first.
SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "eos_token": ("<|endoftext|>", "</s>", "<eos>", "[EOS]"),
}
CAUSAL_ROLES = ("eos_token",)
MASKED_ROLES = ("pad_token", "cls_token", "sep_token", "mask_token")

_USUAL_UNKNOWN_SHARE = 0.05

log = logging.getLogger(__name__)


class Pieces(NamedTuple):
    """A text's tokens, and the characters [start, stop) that each came from."""

    ids: Int[np.ndarray, " N"]
    spans: Int[np.ndarray, "N 2"]


@dataclass(frozen=True, eq=False)
class Subwords:
    """A special token that is spelt out in a text becomes its one id, as in transformers."""

    backend: tokenizers.Tokenizer
    specials: Mapping[str, str]

    def id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.specials[role]) if role in self.specials else None

    @functools.cached_property
    def tokens(self) -> list[str | None]:
        """By id. A vocab.txt that repeats a line leaves an id without a token."""
        by_id = {id_: token for token, id_ in self.backend.get_vocab().items()}
        return [by_id.get(id_) for id_ in range(max(by_id) + 1)]

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """GPT-2 has no unknown token, though its settings give that role to the end of text."""
        return None if self.id("unk_token") == self.id("eos_token") else self.id("unk_token")

    def spellable(self, rows: int) -> Bool[np.ndarray, " rows"]:
        """Which rows of a model's table have a token. It may have been padded for speed."""
        return np.pad([token is not None for token in self.tokens], (0, rows - len(self)))

    def ordinary(self, rows: int) -> Bool[np.ndarray, " rows"]:
        """Which rows have a token that is not special."""
        ordinary, added = self.spellable(rows), self.backend.get_added_tokens_decoder()
        ordinary[[id_ for id_, token in added.items() if token.special]] = False
        return ordinary

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What goes before and after each text, such as [CLS] and [SEP]."""
        probe = self.backend.encode("a")
        added = probe.special_tokens_mask
        first = added.index(0) if 0 in added else len(added) // 2
        return probe.ids[:first], probe.ids[first + added.count(0) :]

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        found = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in found]

    def pieces(self, texts: Sequence[str]) -> list[Pieces]:
        return [
            Pieces(
                np.array(encoding.ids, np.int32),
                np.fromiter(itertools.chain.from_iterable(encoding.offsets), int).reshape(-1, 2),
            )
            for encoding in self.backend.encode_batch(texts, add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def labels(self) -> list[str]:
        """A distinct, readable name for each id: `king` starts a word, and `##ing` carries on."""
        tokens = [token or f"<unused {id_}>" for id_, token in enumerate(self.tokens)]
        decoder = self.backend.decoder
        if isinstance(decoder, decoders.ByteLevel):
            texts = [decoder.decode([token]) for token in tokens]
        elif isinstance(decoder, decoders.Metaspace):
            texts = [token.replace(decoder.replacement, " ") for token in tokens]
        else:
            return tokens
        words = {text[1:] for text in texts if text.startswith(" ")}
        labels: dict[str, None] = {}
        for id_, (token, text) in enumerate(zip(tokens, texts, strict=True)):
            if "\ufffd" in text or not text.strip() or not text.isprintable():
                label = f"<{token}>"
            elif text.startswith(" "):
                label = text[1:]
            else:
                label = f"##{text}" if text in words or text[0].swapcase() != text[0] else text
            labels[f"{label}<{id_}>" if label in labels else label] = None
        return list(labels)

    def for_training(self, *, causal: bool) -> "Subwords":
        """A copy with the special tokens, and the frame, that a new model needs."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        needed = {role: SPELLINGS[role][0] for role in (CAUSAL_ROLES if causal else MASKED_ROLES)}
        made = Subwords(backend, needed | dict(self.specials))
        backend.add_special_tokens([made.specials[role] for role in needed])
        if not causal:
            made.add_bert_frame()
            if isinstance(backend.decoder, decoders.ByteLevel):  # A token has the space before it.
                mask = tokenizers.AddedToken(made.specials["mask_token"], lstrip=True, special=True)
                backend.add_special_tokens([mask])
        elif any(self.frame):
            backend.post_processor = processors.TemplateProcessing(single="$A", pair="$A $B")
        return made

    def with_special_tokens(self, tokens: list[str]) -> "Subwords":
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(tokens)
        return Subwords(backend, self.specials)

    def with_frame(self, start: str, delimiter: str, end: str) -> "Subwords":
        """A copy that puts these tokens around a text or a pair."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.post_processor = processors.TemplateProcessing(
            single=[start, "$A", end],
            pair=[start, "$A", delimiter, "$B", end],
            special_tokens=[(mark, backend.token_to_id(mark)) for mark in (start, delimiter, end)],
        )
        return Subwords(backend, self.specials)

    def add_bert_frame(self) -> None:
        sep, cls = ((self.specials[r], self.id(r) or 0) for r in ("sep_token", "cls_token"))
        self.backend.post_processor = processors.BertProcessing(sep, cls)

    @property
    def lowers_case(self) -> bool:
        return bool(self.backend.normalizer and "a" in self.backend.normalizer.normalize_str("A"))

    def lower_cased(self) -> "Subwords":
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            backend.normalizer.lowercase = True
        else:
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        return Subwords(backend, self.specials)

    def warn_if_much_is_unknown(self, unknown: int, total: int, where: str = "the text") -> None:
        if unknown <= _USUAL_UNKNOWN_SHARE * total:
            return
        if self.ids(["A"]) == [[self.unknown_id]] != self.ids(["a"]):
            advice = (
                "The tokenizer has no capitals: lower-case the text, or train with --lowercase."
            )
        else:
            advice = "Check that the tokenizer suits the text's language."
        share = f"{unknown / total:.0%}"
        log.warning("%s of %s is unknown to the model. %s", share, where, advice)
