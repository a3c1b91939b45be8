from collections import Counter

import numpy as np
import pytest
from scipy import stats

from dfq_mm.core import MixedTasks


def shares(tasks, count=2000):
    episodes = [tasks.episode(3, number) for number in range(count)]
    size = tasks.meta_test_size
    return np.array([e.sites[-size:].count(e.held_out) / size for e in episodes])


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 0.5), (0.5, 1)])
def test_the_held_out_share_is_uniform(low, high):
    drawn = shares(MixedTasks(3, 1, 1000, (low, high)))
    assert stats.kstest(drawn, stats.uniform(low, high - low).cdf).pvalue > 0.01


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_fixed_share_is_exact(share):
    assert set(shares(MixedTasks(4, 2, 8, share), 200)) == {share}


def test_a_meta_test_of_one_keeps_the_mean_share():
    assert shares(MixedTasks(5, 1, 1, 0.3)).mean() == pytest.approx(0.3, abs=0.03)


def test_meta_train_is_equal_blocks_of_the_other_sites():
    tasks, held_out = MixedTasks(4, 3, 5), Counter()
    for number in range(800):
        episode = tasks.episode(0, number)
        others = [site for site in range(4) if site != episode.held_out]
        assert list(episode.sites[:9]) == np.repeat(others, 3).tolist()
        assert len(episode.sites) == tasks.shape.size == 14
        held_out[episode.held_out] += 1
    assert stats.chisquare([held_out[site] for site in range(4)]).pvalue > 0.01


def test_a_small_batch_meets_every_pair_of_sites():
    tasks = MixedTasks(5, 1, 1, 1, max_train_sites=1)
    pairs = {tasks.episode(0, number).sites for number in range(400)}
    assert pairs == {(a, b) for a in range(5) for b in range(5) if a != b}


def test_samples_come_from_their_sites_without_repeats():
    tasks, members = MixedTasks(3, 4, 4), [range(100 * site, 100 * site + 8) for site in range(3)]
    for number in range(50):
        drawn = tasks.draw(members, 1, number)
        assert tuple(item // 100 for item in drawn) == tasks.episode(1, number).sites
        assert len(set(drawn)) == 12
    assert tasks.draw(members, 1, 7) == tasks.draw(members, 1, 7) != tasks.draw(members, 2, 7)


def test_a_tiny_site_repeats_its_samples():
    assert Counter(MixedTasks(2, 3, 3, 1).draw([["a"], ["b"]], 0, 0)) == {"a": 3, "b": 3}


def test_one_site_gives_both_halves_of_an_episode_without_a_repeat():
    tasks = MixedTasks.filling(1, 8)
    assert (tasks.shape.meta_train_size, tasks.shape.meta_test_size) == (4, 4)
    assert sorted(tasks.draw([range(8)], 0, 0)) == list(range(8))


def test_no_site_and_bad_shares_are_refused():
    with pytest.raises(ValueError, match="1 or more"):
        MixedTasks(0, 2, 2)
    with pytest.raises(ValueError, match="held_out_share"):
        MixedTasks(2, 2, 2, (0.8, 0.2))
