import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell._wire.address import Position, Series
from batchwell.errors import ConfigError
from batchwell_workers.order.permutation import ids_at, permute, replacement
from batchwell_workers.order.rng import Key, name_key

seeds = st.integers(0, 2**64 - 1)


def epoch_of(samples, seed=0, epoch=0):
    return ids_at(samples, seed, True, epoch, range(samples))


def z_score(counts):
    """Of a chi-square statistic against equal counts."""
    counts = np.asarray(counts, float).ravel()
    chi, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), counts.size - 1
    return (chi - freedom) / np.sqrt(2 * freedom)


@given(st.integers(1, 300) | st.integers(4000, 20_000), seeds, st.integers(0, 2**40))
def test_an_epoch_is_a_bijection(samples, seed, epoch):
    assert (np.sort(epoch_of(samples, seed, epoch)) == np.arange(samples)).all()


@given(st.integers(2**31, 2**53 - 1), seeds)
def test_the_end_of_a_huge_epoch_is_in_range_and_distinct(samples, seed):
    ids = ids_at(samples, seed, True, 0, range(samples - 500, samples)).tolist()
    assert len(set(ids)) == 500 and min(ids) >= 0 and max(ids) < samples


@pytest.mark.parametrize("samples", [2, 3, 4, 5])
def test_every_permutation_of_a_few_is_equally_likely(samples):
    seen = Counter(tuple(epoch_of(samples, 0, epoch)) for epoch in range(6000))
    assert z_score([seen[order] for order in itertools.permutations(range(samples))]) < 4


@pytest.mark.parametrize("samples", [10, 33, 4097, 5000])
def test_every_id_is_equally_likely_at_a_position_and_beside_another(samples):
    pairs = np.array([permute(samples, seed, 0, np.arange(2)) for seed in range(5000)])
    distances = (pairs[:, 1] - pairs[:, 0]) % samples - 1
    for values, count in ((pairs[:, 0], samples), (distances, samples - 1)):
        bins = min(count, 64)
        assert z_score(np.bincount(values % bins, minlength=bins)) < 4
        assert z_score(np.bincount(values * bins // count, minlength=bins)) < 4


@pytest.mark.parametrize("samples", [3200, 64_000])
def test_class_sorted_data_is_as_mixed_as_under_a_uniform_shuffle(samples):
    def spread(order):
        return np.var([np.bincount(batch * 10 // samples, minlength=10) for batch in order.reshape(-1, 64)])

    ours = np.mean([spread(epoch_of(samples, 0, epoch)) for epoch in range(20)])
    uniform = np.mean([spread(np.random.default_rng(seed).permutation(samples)) for seed in range(20)])
    assert ours == pytest.approx(uniform, rel=0.06)


def test_memory_does_not_grow_with_the_samples():
    tracemalloc.start()
    ids_at(10**12, 0, True, 64, range(10**11, 10**11 + 64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("last", ["keep", "pad", "drop"])
def test_ranks_cover_an_epoch_exactly_from_every_resume_point(last):
    for samples, batch_size, world_size in itertools.product(range(1, 14), range(1, 5), range(1, 6)):
        ranks = [Series(samples, batch_size, rank, world_size, 0, True, last) for rank in range(world_size)]
        span = batch_size * world_size
        for start in range(samples):
            position, offsets, steps = Position(0, start), [], 0
            while position.epoch == 0 and ranks[0].has_step(position.offset):
                rows = [series.rows(position.offset) for series in ranks]
                left = samples - position.offset
                size = -(-left // world_size) if last == "keep" and left < span else batch_size
                assert {len(own) for own in rows} == {size}
                assert len({series.after(position) for series in ranks}) == 1
                offsets += [offset for own in rows for offset in own if offset < samples]
                position, steps = ranks[0].after(position), steps + 1
            assert offsets == list(range(start, samples - ((samples - start) % span if last == "drop" else 0)))
            assert start or steps == ranks[0].steps


def test_filler_copies_the_start_of_the_epoch():
    order = epoch_of(3).tolist()
    assert ids_at(3, 0, True, 0, range(2, 9)).tolist() == [order[at % 3] for at in range(2, 9)]


@given(st.integers(1, 10**6), st.integers(1, 500), st.integers(0, 10**9))
def test_a_step_and_its_position_name_each_other(samples, batch_size, step):
    series = Series(samples, batch_size, 0, 2, 0, True, "keep")
    assert series.step_of(series.position_of(step)) == step
    assert series.after(series.position_of(step)) == series.position_of(step + 1)


def test_an_epoch_with_no_step_is_refused():
    with pytest.raises(ConfigError, match="smaller batch_size"):
        Series(3, 4, 0, 1, 0, True, "drop").check()


def test_golden_vectors():
    """Saved states mean these samples and these draws. If this fails, mend the code, never the numbers."""
    assert epoch_of(10).tolist() == [7, 2, 9, 3, 5, 0, 6, 4, 1, 8]
    assert epoch_of(4096, 2**64 - 1, 3)[:5].tolist() == [3994, 2590, 2167, 3632, 3882]
    assert epoch_of(4097, 1, 0)[:5].tolist() == [3273, 3458, 1185, 1165, 1496]
    assert ids_at(10**9, 7, True, 64, range(10**8, 10**8 + 3)).tolist() == [426815163, 391002362, 7725412]
    assert [replacement(1000, 5, 17, attempt) for attempt in range(3)] == [100, 286, 815]
    draws = Key(1, name_key("train"), 2, 3).draws(4)
    assert [draws.integer(0, 999) for _ in range(10)] == [286, 381, 830, 457, 498, 445, 630, 763, 777, 636]
    assert (draws.uniform(), draws.seed_words()) == (0.521563942999465, [3956574360, 914354587, 3879714726, 3256534627])
