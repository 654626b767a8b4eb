import itertools
import random

import pytest

from jaxemb.config import TOKENIZER_NAMES
from jaxemb.tokenizers import words
from jaxemb.tokenizers.words import get_tokenizer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Hello, World!"', '" hello , world ! "'),
        ("The King's men don’t e-mail", "the king 's men don't e - mail"),
        ("$3.14, or 1,000.", "$ 3.14 , or 1,000 ."),
        ("a <unk> b</s>", "a <unk> b </s>"),
        ("Cafe\u0301 CAF\u00c9", "caf\u00e9 caf\u00e9"),
        ("hy\u00adphen a\u00a0b\u200b", "hyphen a b"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("我喜欢吃西瓜。", "我 喜欢 吃 西瓜 。"),
        ("Apples是苹果", "apples 是 苹果"),
        ("１９９８年，ＧＤＰ增长", "1998 年 ， gdp 增长"),
    ],
)
def test_words(text, expected):
    assert get_tokenizer("words")(text) == expected.split(" ")


def test_whitespace_and_chars_change_nothing():
    assert get_tokenizer("whitespace")(" It's\tNew-York, 北京 ") == ["It's", "New-York,", "北京"]
    assert get_tokenizer("chars")("Ab 北e\u0301") == ["A", "b", "北", "e\u0301"]


def test_the_ascii_shortcut_agrees_with_the_full_pattern():
    for characters in itertools.product("a1s.,'(<_ ", repeat=4):
        text = "".join(characters)
        assert words._split_ascii(text) == words._WORD.findall(text), text
    parts = [*map(chr, range(128)), *["'", "s", "S", "'s", "1", ".", "<unk>", "</S>", "ab"] * 12]
    rng = random.Random(0)
    for text in ("".join(rng.choices(parts, k=8)) for _ in range(20_000)):
        assert words._split_ascii(text) == words._WORD.findall(text), text


@pytest.mark.parametrize("name", words.TOKENIZERS)
def test_pieces_in_bulk_get_the_tokens_that_each_gets_alone(name):
    pieces = [
        "It's",
        "'s",
        "",
        "\x01",
        "Café,",
        "北京大学",
        "<UNK>",
        "a\x1cb",
        "3.14",
        "(x)",
        "'s'",
    ]
    tokenizer = get_tokenizer(name)
    expected = [token for piece in pieces for token in [*tokenizer(piece), words.PIECE_END]]
    assert tokenizer.each(pieces) == expected


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
def test_cutting_at_spaces_first_changes_no_token(name):
    """Training tokenises each piece between spaces alone, and embedding tokenises whole lines."""
    text, tokenizer = "it 's ('s) 's' 3. 14 \u0301a 北京 大学 <unk> x\u3000y", get_tokenizer(name)
    assert tokenizer(text) == [token for piece in text.split(" ") for token in tokenizer(piece)]
