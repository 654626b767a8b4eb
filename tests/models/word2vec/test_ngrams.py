import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import ortho_group

import jaxemb
from jaxemb import JaxembError, UnknownWordError
from jaxemb.distributed.parallel import AXIS
from jaxemb.models.word2vec.ngrams import Sharing, Spellings
from jaxemb.runs.directory import Run
from tests.helpers import topic_lines, topic_purity

SETTINGS = {"preset": "tiny", "subwords": True, "devices": 1}


def ngrams_of(word):
    spelt = f"<{word}>"
    return [spelt[i : i + n] for n in (2, 3) for i in range(len(spelt) - n + 1)]


class SharingTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_fasttexts_update_but_for_the_bound_on_each_axis(self):
        words = ["walk", "walks", "talk", "banana", "ban", "苹果", "水果"]
        rng, spellings = np.random.default_rng(0), Spellings.of(words, 2, 3)
        before, changes = rng.normal(size=(2, len(words), 3)).astype(np.float32)
        loads, axes = np.array([50, 50, 50, 0.1, 0.1, 1, 1]), ortho_group.rvs(3, random_state=0)
        mean_squares = np.array([2, 2 / 16, 2 / 256])
        outputs = np.sqrt(3 * mean_squares)[:, None] * axes
        changes[6] = changes[5]
        sums, shares, squares = (collections.defaultdict(float) for _ in range(3))
        for word, change, load in zip(words, changes, loads, strict=True):
            for ngram in ngrams_of(word):
                sums[ngram] += axes @ change
                squares[ngram] += change @ change
                shares[ngram] += 1 - np.exp(-0.35 * 0.5 * load * mean_squares)
        bounded = {g: axes.T @ (total / np.maximum(1, shares[g])) for g, total in sums.items()}
        moves = {g: move * min(1, squares[g] / (move @ move)) for g, move in bounded.items()}
        np.testing.assert_allclose(moves["果>"], changes[5], rtol=1e-5)
        assert shares["alk"][0] > 1 > shares["alk"][2] > shares["ban"][0]

        sharing, zeros = (
            Sharing.of(spellings, loads, 3),
            np.zeros((spellings.uses.shape[1], 3), "f4"),
        )
        arrays = map(jnp.asarray, (before, before + changes, zeros, outputs, 0.5))
        on_three = jax.vmap(Sharing.share, None, axis_name=AXIS, axis_size=3)
        after, ngrams = (each[0] for each in self.variant(on_three)(sharing, *arrays))
        for word, old, change, new in zip(words, before, changes, after, strict=True):
            expected = old + np.mean([change / 2, *map(moves.get, ngrams_of(word))], axis=0)
            np.testing.assert_allclose(new, expected, atol=1e-4)
        [unseen], _ = spellings.with_vectors(np.asarray(ngrams)).spell(["talks"])
        expected = sum(moves[g] for g in ngrams_of("talks")) / len(ngrams_of("talks"))
        np.testing.assert_allclose(unseen, expected, atol=1e-4)


def test_unseen_words_get_sensible_vectors_that_survive_a_reload(corpus_file, tmp_path, caplog):
    model = jaxemb.train("word2vec", corpus_file, out=tmp_path / "run", **SETTINGS)
    assert topic_purity(model) > 0.95 and "cat77" not in model
    assert {n.word[:3] for n in model.neighbors("Cat77", 5)} == {"cat"}
    assert model.similarity("skyy", "sky1") > model.similarity("skyy", "tea1") + 0.3
    with pytest.raises(UnknownWordError):
        model["zzz"]
    copies = [model.export(tmp_path / name) for name in ("a.npz", "a.safetensors")]
    (tmp_path / "run/vectors.safetensors").unlink()
    for copy in (*copies, tmp_path / "run"):
        np.testing.assert_array_equal(jaxemb.load(copy)["cat77"], model["cat77"])
    model.export(tmp_path / "a.txt")
    assert "npz and safetensors keep the n-grams" in caplog.text

    heir = jaxemb.train("word2vec", ["cat1 cat77"] * 5, init=copies[0], steps=1, learning_rate=1e-9)
    np.testing.assert_allclose(heir[["cat77", "tea7x"]], model[["cat77", "tea7x"]], atol=0.05)


def test_a_run_on_several_devices_resumes_exactly(corpus_file, tmp_path, stop_after):
    settings = SETTINGS | {"devices": 2, "epochs": 2, "mode": "cbow"}
    whole = jaxemb.train("word2vec", corpus_file, **settings)
    stop_after(100)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.train("word2vec", corpus_file, out=tmp_path, checkpoint_every=100, **settings)
    assert Run(tmp_path).saved_steps()[0] < whole.summary["steps"]
    resumed = jaxemb.train("word2vec", corpus_file, out=tmp_path, **settings)
    assert resumed[["cat1", "cat77"]].tobytes() == whole[["cat1", "cat77"]].tobytes()


def test_chinese_words_share_their_characters():
    names = {"cat": "猫", "car": "车", "tea": "茶", "sky": "天"}
    lines = [[chr(0x4E00 + int(w[3:])) + names[w[:3]] for w in t.split()] for t in topic_lines(500)]
    model = jaxemb.train("word2vec", lines, **SETTINGS)
    assert {n.word[1] for n in model.neighbors("绿茶", 5)} == {"茶"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_ngram": 2}, "need --subwords"),
        ({"subwords": True, "min_ngram": 5, "max_ngram": 4}, "is above"),
        ({"subwords": True, "min_ngram": 9}, "No word is long enough"),
    ],
)
def test_mistaken_lengths_are_named(corpus_file, settings, message):
    with pytest.raises(JaxembError, match=message):
        jaxemb.train("word2vec", corpus_file, **settings)
