"""Training samples for a rare, small lesion beside a large organ."""

from itertools import islice

import numpy as np
import pytest

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.planning import fingerprint as measuring
from dfq_mm.data.planning.budget import named_budget
from dfq_mm.data.planning.rarity import plan_oversampling
from dfq_mm.data.planning.rules import make_plan
from dfq_mm.engine import MixedTaskSampler, SiteBalancedSampler
from dfq_mm.engine.auto.config_text import config_text
from dfq_mm.engine.datasets.multi_site import SplitSettings
from dfq_mm.seg.dataset import MultiSiteSegDataset
from tests.data.site_files import noise, save

LABELS = {"classes": ["background", "organ", "lesion"]}
WHOLE, PATCHES = {"size": 32}, {"size": 16, "zoom": 1}


def write(root, has_lesion, cases=10, slices=(5,), side=3, sites="AB"):
    for site in sites:
        for number in range(cases):
            mask = np.zeros((12, 48, 48), np.uint8)
            mask[1:11, 4:44, 4:44] = 1
            if has_lesion(site, number):
                mask[slices, 8 + number : 8 + number + side, 30 : 30 + side] = 2
            save(root / site / "images" / f"{number}.nii", noise((site, number), mask.shape))
            save(root / site / "masks" / f"{number}.nii", mask)
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A fifth of the cases of A and B have a lesion, on one slice. C has none."""
    root = tmp_path_factory.mktemp("lesions")
    return write(root, lambda site, number: site != "C" and number % 5 == 0, sites="ABC")


def dataset(data, preprocessing, part="train", **settings):
    settings.setdefault("val_fraction", 0)
    return MultiSiteSegDataset(part, preprocessing, LABELS, [dict], data_root=data, **settings)


@pytest.mark.parametrize("sampler", [SiteBalancedSampler, MixedTaskSampler])
@pytest.mark.parametrize("preprocessing", [WHOLE, PATCHES])
def test_a_third_of_the_inputs_show_the_lesion_and_healthy_cases_stay(data, preprocessing, sampler):
    def drawn(**settings):
        items, random = dataset(data, preprocessing, **settings), np.random.RandomState(0)
        draw = sampler(items, seed=0).batch
        indices = [index for iteration in range(150) for index in draw(iteration, 12)]
        shown = np.array([2 in items.sample(index, random)[1] for index in indices])
        cases = {(items.data_list[i]["site"], items.data_list[i]["case"]) for i in indices}
        sites = np.array(items.item_sites)[indices]
        return [shown[sites == site].mean() for site in "ABC"], len(cases), (sites == "C").mean()

    assert max(drawn()[0]) < 0.1
    shares, cases, from_c = drawn(rare_classes=["lesion"])
    assert shares == pytest.approx([0.33, 0.33, 0], abs=0.06)
    assert (cases, from_c) == (30, pytest.approx(1 / 3, abs=0.05))


def test_nothing_is_repeated_for_scoring_or_for_a_class_that_is_seen_often(data):
    plain = dataset(data, PATCHES)
    assert dataset(data, PATCHES, rare_classes="organ").data_list == plain.data_list
    scored = [dataset(data, WHOLE, "val", val_fraction=0.5, rare_classes=c) for c in ([], "lesion")]
    assert scored[0].data_list == scored[1].data_list


def test_a_resumed_run_seeks_to_the_same_items(data):
    first, second = (dataset(data, PATCHES, rare_classes="lesion") for _ in range(2))
    stream = list(islice(SiteBalancedSampler(first, seed=1), 600))
    assert SiteBalancedSampler(second, seed=1).batch(99, 6) == stream[594:]
    assert first.data_list == second.data_list


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rare_classes": ["cyst"]}, "organ, lesion"), ({"rare_share": 1}, "between 0 and 1")],
)
def test_wrong_settings_are_named(data, settings, message):
    with pytest.raises(InputError, match=message):
        dataset(data, WHOLE, **settings)


@pytest.mark.parametrize(
    ("every", "slices", "side", "said"),
    [
        (3, range(2, 10), 8, "in 40% of the cases"),
        (1, [5], 8, "on 8% of the slices"),
        (1, range(2, 10), 2, "tiny"),
        (1, range(2, 10), 8, None),
        (10, [5], 2, None),  # One or two cases: perhaps a stray value.
    ],
)
def test_the_plan_notices_what_is_rare(tmp_path, every, slices, side, said):
    write(tmp_path, lambda _, number: number % every == 0, slices=slices, side=side)
    chosen = plan_oversampling(measuring.fingerprint(load_cases(tmp_path)))
    if said is None:
        assert chosen is None
    else:
        assert len(chosen.classes) == 1
        assert f"{chosen.classes[0]} ({said})" in chosen.reason


def test_a_lesion_outside_the_plans_sample_reaches_the_config(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_CASES", 10)
    write(tmp_path, lambda _, number: number in (1, 3))
    plan = make_plan(measuring.fingerprint(load_cases(tmp_path)), named_budget("quick"))
    config = {}
    exec(config_text(plan, SplitSettings(str(tmp_path)), "AB", "quick", 2), config)
    assert config["data"]["rare_classes"] == [plan.labels.classes[2]]
    assert config["model"]["decode_head"]["loss_decode"]["recall_weight"] > 0
