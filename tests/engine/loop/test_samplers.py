from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import ConcatDataset

from dfq_mm.engine import MixedTaskSampler, SiteBalancedSampler

SITES = ConcatDataset([range(4), range(40), range(10)])


def site(index):
    return (index >= 4) + (index >= 44)


def test_each_batch_has_as_many_from_a_small_site_as_from_a_large_one():
    sampler = SiteBalancedSampler(SITES, seed=1)
    batches = [sampler.batch(iteration, 6) for iteration in range(20)]
    assert all(Counter(map(site, batch)) == {0: 2, 1: 2, 2: 2} for batch in batches)
    seen = Counter(index for batch in batches for index in batch)
    assert [seen[index] for index in range(54)] == [10] * 4 + [1] * 40 + [4] * 10


def test_seeking_gives_what_iterating_would_have():
    stream = list(islice(SiteBalancedSampler(SITES, seed=1), 500))
    late = SiteBalancedSampler(SITES, seed=1)
    assert late.batch(70, 7) == stream[490:497]
    late.seek(333)
    assert list(islice(late, 50)) == stream[333:383]
    assert stream != list(islice(SiteBalancedSampler(SITES, seed=2), 500))


def test_an_epoch_based_loop_gets_passes_that_end():
    sampler = SiteBalancedSampler(SITES, seed=1)
    stream = list(islice(sampler, 108))
    sampler.set_epoch(1)
    assert list(sampler) == stream[54:]


def test_ranks_split_every_site_between_them():
    drawn = []
    for rank in range(2):
        sampler = SiteBalancedSampler(SITES, seed=1)
        sampler.rank, sampler.world_size = rank, 2
        drawn += [index for index in sampler.batch(0, 60) if site(index) == 1]
    assert sorted(drawn) == list(range(4, 44))


@pytest.mark.parametrize(
    ("options", "sizes"), [({}, (4, 4)), ({"samples_per_site": 2, "meta_test_size": 5}, (2, 5))]
)
def test_an_episode_comes_from_the_batch_size_or_the_samplers_own(options, sizes):
    batch = MixedTaskSampler(SITES, held_out_share=1, seed=0, **options).batch(3, 13)
    assert list(Counter(map(site, batch)).values()) == [sizes[0], sizes[0], sizes[1]]


def test_one_site_gives_both_parts_of_an_episode():
    sampler = MixedTaskSampler(range(9), seed=0)
    shape, items = sampler.tasks(6).shape, sampler.batch(0, 6)
    assert (shape.meta_train_size, shape.meta_test_size, len(items)) == (3, 3, 6)
    assert set(items) <= set(range(9))
