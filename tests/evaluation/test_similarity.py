import pytest

from jaxemb import JaxembError
from jaxemb.evaluation.similarity import read_pairs
from jaxemb.io.reading import Decoding
from tests.data.test_formats import saved


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("take\tgrab\tV\t8.1\tSYNONYMS\n", ("take", "grab")),
        ("V\ttake\tgrab\t8.1\n", ("take", "grab")),
        ("101\t205\tV\t8.1\n", ("101", "205")),
        (",0,1,2\n0,take,grab,8.1\n", ("take", "grab")),
        ("0,1,2\ntake,grab,8.1\n", ("take", "grab")),
    ],
)
def test_columns_without_names(tmp_path, text, words):
    assert read_pairs(saved(tmp_path, "pairs", text), Decoding()) == [(*words, 8.1)]


def test_one_column_of_words_is_refused(tmp_path):
    with pytest.raises(JaxembError, match="not a similarity file"):
        read_pairs(saved(tmp_path, "pairs", "1,2,some text,8.1\n"), Decoding())
