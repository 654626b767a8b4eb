import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemb import mask_tokens

MASK, STRANGERS = 1, np.arange(1000, 1010)
corrupt = functools.partial(mask_tokens, mask_id=MASK, word_ids=STRANGERS)


def many(tokens, eligible, *, wrap=jax.jit, **options):
    keys = jax.random.split(jax.random.key(0), 4000)
    one = functools.partial(corrupt, tokens=tokens, eligible=eligible, **options)
    return map(np.asarray, wrap(jax.vmap(one))(keys))


def near(share, expected, draws):
    """Within 4.5 standard errors, which chance fails once in 150,000."""
    return np.all(np.abs(share - expected) < 4.5 * np.sqrt(expected * (1 - expected) / draws))


class SharesTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_the_shares_are_those_of_the_paper(self):
        tokens = np.arange(100, 228)
        eligible = (tokens > 100) & (tokens < 202) & (tokens != 150)
        inputs, picked = many(tokens, eligible, wrap=self.variant)

        assert (picked.sum(axis=1) == 15).all() and not picked[:, ~eligible].any()
        assert (inputs == tokens)[~picked].all()
        assert near(picked[:, eligible].mean(axis=0), 0.15, len(picked))
        fates = (inputs == MASK, np.isin(inputs, STRANGERS), inputs == tokens)
        assert near(np.array([f[picked].mean() for f in fates]), np.array([0.8, 0.1, 0.1]), 60_000)
        assert near(np.bincount(inputs[fates[1]] - 1000) / fates[1].sum(), 0.1, fates[1].sum())


@pytest.mark.parametrize(("eligible", "targets"), [([0, 1, 1, 0], 1), ([0, 0, 0, 0], 0)])
def test_a_short_text_has_a_target_if_it_can(eligible, targets):
    _, picked = corrupt(jax.random.key(0), jnp.arange(4), jnp.array(eligible, bool))
    assert picked.sum() == targets


def test_whole_words_are_picked_together_and_fill_the_quota():
    words = np.repeat(np.arange(30), [1, 3, 1, 2, 3] * 6)
    starts = np.diff(words, prepend=-1) > 0
    _, picked = many(np.arange(60), np.ones(60, bool), word_starts=starts)
    assert (picked == picked[:, starts][:, words]).all() and (picked.sum(axis=1) == 9).all()
    assert picked.mean(axis=0).min() > 0.1


def test_a_word_longer_than_the_quota_is_picked_when_there_is_no_other():
    _, picked = many(np.arange(4), np.arange(4) > 0, word_starts=np.arange(4) < 2)
    assert (picked == [False, True, True, True]).all()


def test_a_mask_of_ones_and_zeros_gives_boolean_picks():
    options = {"mask_id": 4, "word_ids": np.arange(5, 9), "rate": 1.0}
    _, picked = mask_tokens(jax.random.key(0), np.arange(3), np.array([1, 0, 1]), **options)
    assert picked.dtype == bool and picked.tolist() == [True, False, True]
