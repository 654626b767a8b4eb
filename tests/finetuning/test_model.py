"""What each model makes of an example, and how it reads packed rows."""

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb import models
from jaxemb.finetuning.config import FinetuneConfig, ForwardOptions
from jaxemb.finetuning.files.examples import Answer, Example, Examples, Wanted
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.finetuning.model import TaskModel
from jaxemb.finetuning.packing import in_buckets
from jaxemb.finetuning.sequences import pack
from jaxemb.finetuning.tasks.answers import locate
from jaxemb.task import Task


@pytest.fixture
def put_to(gpt_folder, bert_folder):
    def put_to(model, name, *, max_length=48, **task):
        trained = jaxemb.load({"gpt": gpt_folder, "bert": bert_folder}[model])._weights.trained
        task = Task(name, max_length, **task)
        backbone = models.spec_of(model).backbone(trained, task, FinetuneConfig())
        return TaskModel(task, backbone, jax.devices()[:1])

    return put_to


def encode(model, *examples, training=False):
    return model.encode(Examples("file", list(examples)), training=training)


def with_sequences(model, *examples, training=False):
    """The instances, which still have their sequences, and how many were truncated."""
    return model.spec.encode(model.task, model.backbone, Examples("file", examples), training)


def spelt(model, tokens):
    known = model.backbone.trained.vocabulary.subwords.tokens
    return " ".join(known[token] for token in tokens)


@pytest.mark.parametrize(
    ("model", "task", "texts", "expected"),
    [
        ("gpt", "classify", "a", ["<a>"]),
        ("gpt", "entail", "ab", ["<a$b>"]),
        ("gpt", "similarity", "ab", ["<a$b>", "<b$a>"]),
        ("gpt", "choice", "abcd", ["<a$b>", "<a$c>", "<a$d>"]),
        ("bert", "classify", "a", ["[a]"]),
        ("bert", "similarity", "ab", ["[a]b]"]),
        ("bert", "choice", "abc", ["[a]b]", "[a]c]"]),
    ],
)
def test_the_papers_input_transformations(put_to, model, task, texts, expected):
    marks = {"<": "<|start|>", "$": "<|delimiter|>", ">": "<|extract|>", "[": "[CLS]", "]": "[SEP]"}
    model = put_to(model, task)
    (instance,), _ = with_sequences(model, Example(tuple(texts)))
    found = [spelt(model, sequence.tokens).split() for sequence in instance.sequences]
    assert found == [[marks.get(mark, mark) for mark in sequence] for sequence in expected]


def test_the_longer_text_of_a_pair_is_cut_first(put_to):
    model = put_to("bert", "entail", max_length=9)
    pairs = [("a " * 20, "b b"), ("a " * 5, "b " * 20), ("a", "b")]
    instances, truncated = with_sequences(model, *map(Example, pairs))
    lengths = [[len(text.ids) for text in one.sequences[0].texts] for one in instances]
    assert (lengths, truncated) == ([[4, 2], [3, 3], [1, 1]], 2)


def test_gpts_auxiliary_loss_is_transformers_language_model_loss(put_to, peers, gpt_folder):
    """Packed side by side, each sequence has the loss that it has alone."""
    model = put_to("gpt", "classify", labels=("a", "b"))
    encoded = encode(model, Example(("The river bank",)), Example(("hello",)))
    params, inputs = model.backbone.trained.params, encoded.inputs
    rows = pack(inputs, np.arange(2), inputs.offsets, (1, 32)).rows
    states = jax.jit(model.network(ForwardOptions(lm_weight=1)).states)(params, rows)
    loss = jax.jit(model.backbone.language_loss, static_argnums=3)(params, states, rows, "float32")

    theirs, _ = peers.load(gpt_folder, "AutoModelForCausalLM")
    table = theirs.resize_token_embeddings(len(params["tokens"]), mean_resizing=False)
    table.weight.data[-3:] = table.weight.new_tensor(np.array(params["tokens"][-3:]))
    ids = [[tokens] for tokens in np.split(inputs.tokens, inputs.offsets[1:])]
    expected = sum(peers.run(theirs, one, labels=one).loss.item() for one in ids)
    assert loss == pytest.approx((expected, 2), rel=1e-5)


@pytest.mark.parametrize("name", ["gpt", "bert"])
def test_in_buckets_each_text_has_the_states_that_it_has_in_a_row_of_its_own(put_to, name):
    model = put_to(name, "tag", labels=("O",))
    words = ["the", "river", "bank", "said", "hello", "to", "a", "bank", "loan"] * 2
    examples = [Example(tuple(words[n : 2 * n]), ("O",) * n) for n in (2, 9, 1, 5, 4, 3)]
    inputs, slots = encode(model, *examples).inputs, np.arange(len(examples))
    # Each micro-batch has its own order, and a slot may be larger than its text.
    layout = in_buckets(np.stack([inputs.lengths[::-1], inputs.lengths + slots[:, None]]), 4, 512)
    buckets = jax.tree.map(lambda array: array[1], layout.buckets)
    assert len(buckets.windows) > 2

    def states(starts, shape, buckets=None):
        rows, _, positions, _ = pack(inputs, slots, starts, shape)
        found = jax.jit(model.network().states)(
            model.backbone.trained.params, rows._replace(buckets=buckets)
        )
        return np.asarray(found).reshape(-1, found.shape[-1])[positions]

    bucketed = states(layout.starts[1].ravel(), layout.shape, buckets)
    np.testing.assert_allclose(bucketed, states(slots * 48, (len(slots), 48)), atol=1e-5)


def test_a_tag_is_on_a_words_first_token_and_a_word_without_tokens_is_unknown(put_to):
    model = put_to("bert", "tag", labels=("X", "Y", "Z"))
    example = Example(("a.b", "\u200b", "cd"), ("X", "Y", "Z"))
    (instance,), _ = with_sequences(model, example, training=True)
    assert spelt(model, instance.sequences[0].tokens) == "[CLS] a . b [UNK] c ##d [SEP]"
    assert instance.target.tolist() == [-1, 0, -1, -1, 1, 2, -1, -1]


@pytest.mark.parametrize("place", range(0, 29, 4))
def test_only_windows_that_hold_the_whole_answer_are_labelled(put_to, place):
    model = put_to("bert", "qa", max_length=14, overlap=3)
    context = "a " * place + "The River bank" + " a" * (28 - place)
    example = Example(("q", context), (Answer("The River bank", 2 * place),))
    windows = encode(model, example, training=True).instances
    assert len(windows) == 4 and any(window.target.any() for window in windows)
    for window in windows:
        tokens, (first, last) = window.sequences[0].tokens, window.target
        holds_it = "the river bank" in spelt(model, tokens)
        assert spelt(model, tokens[first : last + 1]) == ("the river bank" if holds_it else "[CLS]")


def test_a_wrong_answer_start_is_repaired_or_skipped_and_counted(put_to, caplog):
    assert locate(Answer("ab", 7), "ab c ab c ab") == (5, 7)
    assert locate(Answer("one"), "onerous money for One") == (18, 21)
    assert locate(Answer("北京"), "在北京市，北京。") == (1, 3)
    assert locate(Answer("AB c", -1), "x ab\n c") == (2, 7)
    model, answers = put_to("bert", "qa"), [("bank", 4), ("bank", 0), ("lake", 4)]
    examples = (Example(("q", "the bank"), (Answer(*answer),)) for answer in answers)
    found = encode(model, *examples, training=True).instances
    assert [instance.target.tolist() for instance in found] == [[4, 4], [4, 4]]
    assert "2 of the 3 answers" in caplog.text and "1 were found elsewhere" in caplog.text
    assert "Skipped 1 of the 3 questions" in caplog.text


def test_cmrcs_wrong_answer_starts_are_counted(put_to, data, caplog):
    examples = read_examples(data / "tasks/qa/cmrc2018_dev.json.gz", Wanted("qa"))
    put_to("bert", "qa", max_length=1024).encode(examples, training=True)
    assert "200 of the 9,657 answers" in caplog.text


def test_a_model_that_may_abstain_does_so_unless_a_window_has_a_better_span(put_to):
    model, example = put_to("bert", "qa", may_abstain=True), Example(("q", "the Bank"))
    (window,) = encode(model, example).instances
    for of_nothing, answer in ((1, "Bank"), (3, "")):
        logits = np.array([of_nothing, 9, 9, 0, 2, 9], float)[:, None].repeat(2, axis=1)
        assert model.spec.decode(model.task, example, [(window, logits)])["answer"] == answer
