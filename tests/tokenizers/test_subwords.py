import json

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.data import passages
from jaxemb.tokenizers.files import read_subwords, write_subwords
from jaxemb.tokenizers.subwords import train_subwords
from tests.helpers import subword_corpus, topic_lines

TEXT = "The  playful players\tplayed.\n\n 使用语言模型 isn't Café's  \n" * 3
SPECIALS = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"


def learn(algorithm, text=TEXT, size=300, causal=True):
    settings = {"text_bytes": len(text), "min_count": 1, "lowercase": None, "causal": causal}
    return train_subwords(algorithm, [text], size=size, **settings)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("bpe", "The played\n模型 Ω"),
        ("chars", "The played\n模型 [UNK]"),
        ("wordpiece", "the played 模 型 [UNK]"),
        ("words", "the played \n 模 型 [UNK]"),
        ("whitespace", "The [UNK] \n [UNK] [UNK]"),
    ],
)
def test_a_learnt_tokenizer_is_the_same_on_disk_and_in_transformers(
    peers, tmp_path, algorithm, expected
):
    write_subwords(subwords := learn(algorithm), tmp_path)
    [ids] = subwords.ids([text := "The played\n模型 Ω"])
    assert subwords.decode(ids) == expected and len(set(subwords.labels)) == len(subwords)
    assert read_subwords(tmp_path).ids([text]) == [ids]
    assert peers.transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ids


@pytest.mark.parametrize(
    ("algorithm", "size"), [("bpe", 280), ("wordpiece", 60), ("wordpiece", 20)]
)
def test_the_same_text_gives_the_same_ids_and_no_more_than_asked(algorithm, size):
    text = TEXT + " ".join(topic_lines(20))
    first, *others = (learn(algorithm, text, size).tokens for _ in range(6))
    assert all(other == first for other in others) and len(first) == size


def test_labels_tell_words_from_their_pieces():
    subwords = learn("bpe", " s sing ring ding." * 20, 300)
    assert {"##ing", "sing", "s", "##s", "."} <= set(subwords.labels)


def test_chunks_tokenise_as_the_whole_does_however_the_text_arrives(monkeypatch):
    monkeypatch.setattr(passages, "_CHUNK", 16)
    monkeypatch.setattr(passages, "_LONGEST_CHUNK", 64)
    subwords, text = learn("bpe"), TEXT * 5
    whole, by_letter = (
        list(passages.chunks(parts, blank_lines_end=False)) for parts in ([text], text)
    )
    assert whole == by_letter and len(whole) > 20
    assert [id_ for ids in subwords.ids(whole) for id_ in ids] == subwords.ids([text])[0]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_tokens_id_is_its_line_whatever_the_lines_before_hold(tmp_path, ending):
    lines = f"\ufeff{SPECIALS}\u2028\n##\u2028\n\x85\n\n \n\x85\na\rb\n是\n"
    (tmp_path / "vocab.txt").write_bytes(lines.replace("\n", ending).encode())
    subwords = read_subwords(tmp_path / "vocab.txt")
    assert subwords.ids(["是"]) == [[12]] and len(set(subwords.labels)) == 13
    write_subwords(subwords, tmp_path / "again")
    assert read_subwords(tmp_path / "again").tokens == subwords.tokens


def test_a_vocabulary_without_capitals_lower_cases_or_warns(tmp_path, caplog):
    (vocab := tmp_path / "vocab.txt").write_text(SPECIALS + "a\napple\n##s\n是\n苹\n果\n")

    def unknown(**settings):
        return subword_corpus(tmp_path, "bert", ["Apples是苹果"], tokenizer=vocab, **settings)[
            1
        ].summary.unknown

    assert unknown() == 0
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert unknown(lowercase=True) == 0 and not caplog.text
    assert unknown() == 1 and "no capitals" in caplog.text


def test_gpt2s_two_files_load(tmp_path):
    (subwords := learn("bpe")).backend.model.save(str(tmp_path))
    assert read_subwords(tmp_path / "vocab.json").ids([TEXT]) == subwords.ids([TEXT])
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(JaxembError, match=r"merges\.txt beside it"):
        read_subwords(tmp_path)


def test_a_given_tokenizer_gains_the_special_tokens_that_it_lacks(tmp_path):
    write_subwords(gpts := learn("bpe"), tmp_path)
    subwords = subword_corpus(tmp_path, "bert", [TEXT], tokenizer=tmp_path)[1].vocabulary.subwords
    assert subwords.tokens == [*gpts.tokens, "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    assert subwords.frame == ([len(gpts) + 1], [len(gpts) + 2])


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece"])
def test_a_word_level_model_takes_pieces_for_words(tmp_path, algorithm):
    lines = iter(topic_lines(50))
    jaxemb.train(
        "word2vec", lines, out=tmp_path, tokenizer=algorithm, preset="tiny", steps=5, devices=1
    )
    model = jaxemb.load(tmp_path)
    pieces = model._lexicon.table.tokenizer("cat1 tea0")
    assert "".join(pieces).replace("#", "") == "cat1tea0"
    np.testing.assert_array_equal(
        model.embed(["cat1 tea0"], pool="word")[0], [model[p] for p in pieces]
    )


def test_added_tokens_are_read_from_the_settings(tmp_path):
    (tmp_path / "vocab.txt").write_text(SPECIALS + "[unused1]\nbob\n")
    settings = {
        "additional_special_tokens": ["[unused1]"],
        "added_tokens_decoder": {"7": {"content": "new"}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert read_subwords(tmp_path).ids(["[unused1] bob new"]) == [[5, 6, 7]]


def test_a_mask_takes_in_the_space_that_a_byte_level_token_would_have():
    subwords = learn("bpe", causal=False)
    assert subwords.ids(["a [MASK]"]) == subwords.ids(["a[MASK]"])
