import numpy as np
import pytest

from jaxemb.data.batches import NOTHING, Shuffle


@pytest.mark.parametrize("items", [1, 49, 50, 51, 100, 1003])
@pytest.mark.parametrize("batch_size", [1, 7, 64, 2000])
def test_an_epoch_has_each_item_once_however_it_is_asked_for(items, batch_size):
    shuffle = Shuffle(items, batch_size=batch_size, seed=0, span=8, chunk=50)
    steps = range(shuffle.steps_per_epoch, 2 * shuffle.steps_per_epoch)
    whole = shuffle.indices(steps)
    assert sorted(whole[whole != NOTHING]) == list(range(items))
    for step in reversed(steps):
        alone = shuffle.indices(range(step, step + 1), multiple=3)[0]
        assert alone.tolist() == [*whole[step - steps.start], *[NOTHING] * (-batch_size % 3)]


def test_each_epoch_and_seed_has_its_own_order_and_a_chunk_stays_within_few_spans():
    orders = [
        Shuffle(4096, batch_size=512, seed=seed, span=64, chunk=512).indices(range(step, step + 1))
        for seed, step in [(0, 0), (0, 8), (1, 0)]
    ]
    spans = [frozenset(order[0] // 64) for order in orders]
    assert len(set(spans)) == 3 and {len(chunk) for chunk in spans} == {8}
    assert np.mean(np.abs(np.diff(orders[0])) == 1) < 0.05
