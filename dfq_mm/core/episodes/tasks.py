"""Mixed task sampling of ETTA-SE (Li et al., 2021), Eq. 3."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class EpisodeShape:
    """The order of an episode's batch: equal blocks of meta-train sites, then the meta-test."""

    train_sites: int
    samples_per_site: int
    meta_test_size: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number from 1, not {value!r}")

    @property
    def meta_train_size(self) -> int:
        return self.train_sites * self.samples_per_site

    @property
    def size(self) -> int:
        return self.meta_train_size + self.meta_test_size


@dataclass(frozen=True)
class Episode:
    """The held-out site, and the site of each sample in the order of ``EpisodeShape``."""

    held_out: int
    sites: tuple[int, ...]


@dataclass(frozen=True)
class MixedTasks:
    """Composes episodes. Each is a function of a seed and its number.

    Attributes:
        num_sites: K, the number of source sites. A single one supplies both parts, and the
            method has to make the meta-test differ.
        samples_per_site: meta-train samples from each site that is not held out.
        meta_test_size: meta-test samples.
        held_out_share: the held-out site's share of the meta-test: a number, the bounds of a
            uniform distribution, or three or more to choose from. 1 is plain task sampling.
        max_train_sites: for a batch too small for K − 1 sites, the number drawn in each episode.
    """

    num_sites: int
    samples_per_site: int
    meta_test_size: int
    held_out_share: float | Sequence[float] = (0.0, 1.0)
    max_train_sites: int | None = None

    def __post_init__(self) -> None:
        if self.num_sites < 1:
            raise ValueError(f"num_sites must be 1 or more, not {self.num_sites}")
        _ = self.shape, self._shares

    @classmethod
    def filling(
        cls,
        num_sites: int,
        batch_size: int,
        held_out_share: float | Sequence[float] = (0.0, 1.0),
        samples_per_site: int | None = None,
        meta_test_size: int | None = None,
    ) -> "MixedTasks":
        """Episodes of ``batch_size`` samples, in which each site and the meta-test get about alike.

        Where the batch is too small for every site, each episode draws as many as fit.
        """
        size = max(batch_size, 2)
        room = max(size - (meta_test_size or 1), 1)
        sites = max(min(num_sites - 1, room // (samples_per_site or 1)), 1)
        share = room // sites if meta_test_size else round(size / (sites + 1))
        per_site = samples_per_site or max(min(share, room // sites), 1)
        meta_test = meta_test_size or max(size - sites * per_site, 1)
        return cls(num_sites, per_site, meta_test, held_out_share, sites)

    @classmethod
    def of_every_site(cls, num_sites: int, batch_size: int) -> "MixedTasks":
        """As many samples from each site as fit ``batch_size``, and one at least."""
        count = max(batch_size // num_sites, 1)
        return cls(num_sites, count, count, held_out_share=1.0)

    @property
    def shape(self) -> EpisodeShape:
        others = max(self.num_sites - 1, 1)
        train_sites = others if self.max_train_sites is None else min(others, self.max_train_sites)
        return EpisodeShape(train_sites, self.samples_per_site, self.meta_test_size)

    @property
    def _shares(self) -> list[float]:
        share = self.held_out_share
        bounds = list(share) if isinstance(share, Sequence) else [share, share]
        numbers = all(isinstance(bound, int | float) for bound in bounds)
        if len(bounds) < 2 or not numbers or not all(a <= b for a, b in pairwise([0, *bounds, 1])):
            raise ValueError(
                "held_out_share must be a number from 0 to 1, a pair (low, high), or a rising list "
                f"of choices, not {share!r}"
            )
        return bounds

    def episode(self, seed: int, number: int) -> Episode:
        """Eq. 3: which site each sample comes from."""
        rng = random.Random(f"episode {seed} {number}")
        held_out = rng.randrange(self.num_sites)
        others = [site for site in range(self.num_sites) if site != held_out] or [held_out]
        train_sites = sorted(rng.sample(others, self.shape.train_sites))
        # Rounding at random keeps the mean share even in a meta-test of one sample.
        shares = self._shares
        share = rng.uniform(*shares) if len(shares) == 2 else rng.choice(shares)
        expected = share * self.meta_test_size
        from_held_out = int(expected + rng.random())
        proportions = [rng.expovariate(1) for _ in others]
        rest = rng.choices(others, proportions, k=self.meta_test_size - from_held_out)
        meta_train = [site for site in train_sites for _ in range(self.samples_per_site)]
        return Episode(held_out, (*meta_train, *[held_out] * from_held_out, *rest))

    def draw(self, members: Sequence[Sequence[Item]], seed: int, number: int) -> list[Item]:
        """An episode's samples, from each site's ``members``. One repeats only in a tiny site."""
        sites = self.episode(seed, number).sites
        rng = random.Random(f"samples {seed} {number}")
        drawn: dict[int, list[Item]] = {}
        for site in sorted(set(sites)):
            pool, wanted = members[site], sites.count(site)
            order = rng.sample(range(len(pool)), min(wanted, len(pool)))
            drawn[site] = [pool[order[i % len(order)]] for i in range(wanted)]
        return [drawn[site].pop() for site in sites]
