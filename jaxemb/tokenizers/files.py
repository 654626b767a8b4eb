"""Tokenizers on disk, in the files that transformers reads and writes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.io.paths import check_inside
from jaxemb.io.reading import Decoding, read_blocks, read_json_object, read_lines
from jaxemb.io.writing import atomic_file, write_json
from jaxemb.tokenizers.subwords import SPELLINGS, Subwords, byte_level, word_piece

WHOLE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
WORD_PIECES, BPE_TOKENS, BPE_MERGES = "vocab.txt", "vocab.json", "merges.txt"
OLDER_SETTINGS = ("special_tokens_map.json", "added_tokens.json")
FILES = (WHOLE, SETTINGS, WORD_PIECES, BPE_TOKENS, BPE_MERGES, *OLDER_SETTINGS)

_MOST_IDS = 1 << 24
_BERT_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MPNetTokenizer")
_ROBERTA, _XLM_ROBERTA = "RobertaTokenizer", "XLMRobertaTokenizer"
# Their special tokens are <s> and the like, though MPNet's vocabulary has BERT's as well.
_ROBERTA_CLASSES = (_ROBERTA, _XLM_ROBERTA, "MPNetTokenizer")
# What transformers calls the settings of BERT's normaliser.
_BERT_SETTINGS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


def read_subwords(path: Path, *, with_model: bool = False, usual_class: str = "") -> Subwords:
    """Reads a tokenizer.json, a vocab.txt, a vocab.json beside its merges.txt, or their folder.

    Where no settings say whether a vocab.txt is lower-cased, it is if it has no capitals, or if it
    comes `with_model`, as transformers has it. `usual_class` stands for one that they do not name.
    """
    file = _main_file(path) if path.is_dir() else path
    if path.is_dir() and not with_model:  # A model's folder has been checked as a whole.
        check_inside(path, (file.with_name(name) for name in FILES))
    settings = _settings(file.parent) if file.name in FILES else {}
    class_name = str(settings.get("tokenizer_class") or "").removesuffix("Fast")
    class_name = class_name or (usual_class if usual_class in _ROBERTA_CLASSES else "")
    is_whole = False
    if not (is_json := _is_json(file)):
        _check_class(file, class_name, _BERT_CLASSES)
        backend = _from_word_pieces(file, settings, with_model)
    elif isinstance((record := read_json_object(file)).get("model"), dict):
        backend, is_whole = _built(file, lambda: Backend.from_str(json.dumps(record))), True
        _follow_roberta_settings(backend, class_name, settings)
        if class_name in _BERT_CLASSES or (with_model and not class_name):
            _follow_bert_settings(backend, settings)
    else:
        _check_class(file, class_name, ("GPT2Tokenizer", _ROBERTA))
        backend = _from_merges(file, record, settings)
    _check_ids(file, backend)
    backend.no_padding()
    backend.no_truncation()
    specials = _specials(backend, settings, like_roberta=class_name in _ROBERTA_CLASSES)
    _add_tokens(backend, specials, settings)
    subwords = Subwords(backend, specials)
    if not is_whole and class_name in _ROBERTA_CLASSES:
        if mask := specials.get("mask_token"):  # It takes in the space before it.
            backend.add_special_tokens([AddedToken(mask, lstrip=True, special=True)])
        return subwords.with_roberta_frame()
    if not is_json and {"cls_token", "sep_token"} <= specials.keys():
        subwords.add_bert_frame()
    return subwords


def read_bare(file: Path) -> Subwords:
    """A tokenizer.json just as the `tokenizers` library runs it, with any truncation."""
    record = read_json_object(file)
    _check_ids(file, backend := _built(file, lambda: Backend.from_str(json.dumps(record))))
    backend.no_padding()
    unknown = getattr(backend.model, "unk_token", None)
    if isinstance(id_ := record["model"].get("unk_id"), int):  # Unigram's.
        unknown = backend.id_to_token(id_)
    return Subwords(backend, {"unk_token": unknown} if unknown else {})


def write_subwords(subwords: Subwords, folder: Path, **settings: Any) -> None:
    """Writes what `AutoTokenizer.from_pretrained(folder)` turns into the very same pipeline."""
    normalizer = subwords.backend.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        settings |= {name: getattr(normalizer, own) for own, name in _BERT_SETTINGS.items()}
    with atomic_file(folder / WHOLE, overwrite=True) as file:
        file.write(subwords.backend.to_str().encode())
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    write_json(folder / SETTINGS, about | dict(subwords.specials) | settings)


def _main_file(folder: Path) -> Path:
    for name in (WHOLE, WORD_PIECES, BPE_TOKENS, f"tokenizer/{WHOLE}"):  # The last is a run's.
        if (folder / name).is_file():
            return folder / name
    raise JaxembError(
        f"{folder} has no tokenizer: no {WHOLE}, {WORD_PIECES} or {BPE_TOKENS}. "
        "In transformers, tokenizer.save_pretrained() writes one."
    )


def _is_json(file: Path) -> bool:
    first = next(read_lines(file, Decoding(lenient=True)), "").strip()
    return file.suffix == ".json" or first.startswith('{"')


def _settings(folder: Path) -> dict[str, Any]:
    def read(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).exists() else {}

    specials, added = map(read, OLDER_SETTINGS)
    return specials | read(SETTINGS) | {"added": added}


def _check_ids(file: Path, backend: Backend) -> None:
    if not backend.get_vocab_size():
        raise JaxembError(f"{file} holds no tokens.")
    if (last := max(backend.get_vocab().values())) >= _MOST_IDS:
        raise JaxembError(f"{file} has a token with the id {last:,}. The limit is {_MOST_IDS:,}.")


def _check_class(file: Path, class_name: str, known: tuple[str, ...]) -> None:
    if class_name and class_name not in (*known, "PreTrainedTokenizer"):
        raise JaxembError(
            f"{file} belongs to a {excerpt(class_name)}, which jaxemb reads only from a {WHOLE}."
        )


def _built(file: Path, build: Callable[[], Backend]) -> Backend:
    try:
        return build()
    except Exception as error:  # The library raises nothing more exact.
        raise JaxembError(f"{file} is not a tokenizer that can be read: {error}.") from None


def _from_word_pieces(file: Path, settings: dict[str, Any], with_model: bool) -> Backend:
    """A token's id is its line, so only a line feed ends one, and nothing is trimmed."""
    text = "".join(read_blocks(file, Decoding(exact=True, any_line_end=False, flag=None)))
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n").split("\n")
    tokens = {token: id_ for id_, token in enumerate(lines)}
    spellings = (_spelling(settings.get("unk_token")), *SPELLINGS["unk_token"])
    if not (unknown := next((token for token in spellings if token and token in tokens), None)):
        raise JaxembError(f"{file} is not a WordPiece vocabulary: no line of it is [UNK].")
    cased = any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
    backend = word_piece(tokens, unknown)
    _follow_bert_settings(backend, {"do_lower_case": with_model or not cased} | settings)
    return backend


def _follow_bert_settings(backend: Backend, settings: dict[str, Any]) -> None:
    """transformers lets these override what tokenizer.json says."""
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for own, name in _BERT_SETTINGS.items():
            if settings.get(name) is not None:
                setattr(backend.normalizer, own, bool(settings[name]))


def _follow_roberta_settings(backend: Backend, class_name: str, settings: dict[str, Any]) -> None:
    """transformers makes these classes' pre-tokenizers anew, whatever tokenizer.json says."""
    space = settings.get("add_prefix_space")
    if class_name == _ROBERTA and isinstance(backend.model, models.BPE):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
    elif class_name == _XLM_ROBERTA and isinstance(backend.model, models.Unigram):
        marks = pre_tokenizers.Metaspace(prepend_scheme="never" if space is False else "always")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])


def _from_merges(file: Path, tokens: dict[str, Any], settings: dict[str, Any]) -> Backend:
    if not (merges := file.with_name(BPE_MERGES)).is_file():
        raise JaxembError(f"{file} is not a {WHOLE}, nor a {BPE_TOKENS} with {merges} beside it.")
    lines = read_lines(merges, Decoding(flag=None))
    pairs: Any = [tuple(one.split(" ")) for one in lines if one and not one.startswith("#version")]
    space = bool(settings.get("add_prefix_space"))
    return _built(file, lambda: byte_level(models.BPE(tokens, pairs), prefix_space=space))


def _spelling(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    if not isinstance(token, str):
        return None
    check_string(token, "A token in the tokenizer's settings")
    return token


def _specials(backend: Backend, settings: dict[str, Any], *, like_roberta: bool) -> dict[str, str]:
    found = {}
    for role, usual in SPELLINGS.items():
        usual = usual[1:] + usual[:1] if like_roberta and role != "unk_token" else usual
        known = (token for token in usual if backend.token_to_id(token) is not None)
        if token := _spelling(settings.get(role)) or next(known, None):
            found[role] = token
    return found


def _add_tokens(backend: Backend, specials: dict[str, str], settings: dict[str, Any]) -> None:
    """Those that a tokenizer.json has already keep their own rules."""
    has = {token.content for token in backend.get_added_tokens_decoder().values()}
    by_id = {str(id_): token for token, id_ in settings.get("added", {}).items()}
    if isinstance(decoder := settings.get("added_tokens_decoder"), dict):
        by_id |= {id_: _spelling(token) for id_, token in decoder.items()}
    lists = map(settings.get, ("additional_special_tokens", "extra_special_tokens"))
    extra = [_spelling(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
    special = [token for token in (*specials.values(), *extra) if token and token not in has]
    for _, token in sorted(by_id.items(), key=lambda item: item[0].zfill(12)):
        if token and token not in has:
            (backend.add_special_tokens if token in special else backend.add_tokens)([token])
    backend.add_special_tokens(special)
