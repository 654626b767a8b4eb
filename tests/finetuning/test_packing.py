import numpy as np
import pytest

from jaxemb.data.batches import NOTHING
from jaxemb.distributed.parallel import Hardware
from jaxemb.finetuning.packing import BatchSampler


def sampler_of(lengths, devices=1, platform="cpu", **options):
    options = {"batch_size": 32, "steps": 100_000, "accumulate": None, "seed": 0} | options
    return BatchSampler(lengths, Hardware(platform=platform, devices=devices), **options)


def epoch_of(sampler, epoch=0):
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    return [sampler.instances(range(step, step + 1)) for step in steps]


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_packs_each_instance_once_and_no_two_sequences_overlap(seed):
    rng = np.random.default_rng(seed)
    count, size = int(rng.integers(1, 400)), int(rng.integers(1, 40))
    lengths = rng.lognormal(3, 1, (count, rng.integers(1, 4))).astype(int).clip(1, 512)
    lengths[:, 1:] *= rng.random(lengths[:, 1:].shape) < 0.7
    devices, accumulate = int(rng.integers(1, 6)), [None, 3][seed % 2]
    options = {"batch_size": size, "accumulate": accumulate, "transformer_dim": seed % 3 * 16}
    sampler, seen = sampler_of(lengths, devices, **options), []
    for group, (micro_batches,) in epoch_of(sampler, epoch=seed):
        assert len(micro_batches) % devices == 0 and 0 < (micro_batches != NOTHING).sum() <= size
        for slots, starts in zip(micro_batches, group.layout.starts, strict=True):
            taken, is_used = np.zeros(group.layout.shape, int), slots != NOTHING
            for start, length in zip(
                starts[is_used].flat, lengths[slots[is_used]].flat, strict=True
            ):
                row, column = divmod(start, taken.shape[1])
                if group.layout.buckets:
                    taken.ravel()[start : start + length] += 1
                else:
                    taken[row, column : column + length] += 1
            assert taken.max() <= 1 and taken.sum() == lengths[slots[is_used]].sum()
            seen += slots[is_used].tolist()
    assert sorted(seen) == list(range(count))


def test_little_is_padding_even_with_a_few_very_long_texts():
    lengths = np.random.default_rng(0).integers(5, 50, (5000, 1))
    lengths[:20] = 500
    sampler = sampler_of(lengths)
    tokens = sum(group.padded_tokens for group, _ in epoch_of(sampler))
    assert len(sampler.groups) == 2 and tokens < 1.15 * lengths.sum()


def test_length_buckets_are_for_long_texts_of_mixed_lengths_on_a_cpu():
    lengths = np.random.default_rng(0).normal(170, 60, (8000, 1)).astype(int).clip(30, 384)

    def is_bucketed(lengths, **options):
        options = {"steps": 500, "transformer_dim": 128} | options
        return any(group.layout.buckets for group in sampler_of(lengths, **options).groups)

    assert is_bucketed(lengths)
    assert not is_bucketed(lengths // 10) and not is_bucketed(lengths, steps=5)
    assert not is_bucketed(lengths, platform="gpu") and not is_bucketed(
        lengths, transformer_dim=None
    )


def test_the_order_changes_with_the_epoch_and_the_seed_but_not_the_devices():
    lengths = np.random.default_rng(0).integers(5, 50, (320, 1))

    def batches(epoch=0, **options):
        return [{*chosen.flat} for _, chosen in epoch_of(sampler_of(lengths, **options), epoch)]

    assert batches(seed=1) != batches() == batches(devices=4) != batches(epoch=1)
