"""How the plan fits the network, the contrast and the length to the task and the budget."""

from dataclasses import replace

import numpy as np
import pytest

from dfq_mm.data.layouts import load_cases
from dfq_mm.data.planning.budget import LEAST_STEPS, named_budget
from dfq_mm.data.planning.encoders import DINOV2, RESNET18
from dfq_mm.data.planning.fingerprint import fingerprint
from dfq_mm.data.planning.rules import make_plan
from tests.data.planning.test_rules import disc, pictures, write

QUICK = named_budget("quick")


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return fingerprint(load_cases(pictures(tmp_path_factory.mktemp("discs"), [disc(96, 20)] * 4)))


def test_the_default_encoder_follows_the_weights_and_the_sequences(discs):
    chosen = [
        make_plan(discs, QUICK, weights).network.encoder for weights in ("hub", "file", "none")
    ]
    assert chosen == [DINOV2, RESNET18, None]
    two = tuple(replace(case, units=case.units * 2) for case in discs.cases)
    plan = make_plan(replace(discs, cases=two), QUICK)
    assert plan.network.encoder == RESNET18
    assert "mix the sequences" in plan.reasons["network"]


def test_only_a_pretrained_segmentor_trains_in_episodes(discs):
    plans = [make_plan(discs, QUICK, weights) for weights in ("hub", "file", "none")]
    plans.append(make_plan(replace(discs, task="classification"), QUICK))
    assert [plan.methods for plan in plans] == [["ETTA"], ["ETTA"], [], []]


def test_a_vit_gets_small_pictures_enlarged_and_a_convolutional_network_does_not(discs):
    sides = [
        make_plan(discs, QUICK, weights).preprocessing["long_side"] for weights in ("hub", "file")
    ]
    assert sides == [168, 96]


def test_steps_grow_with_the_cases_and_the_classes_until_the_budget_is_spent(discs):
    def steps(cases, classes=2, budget=QUICK):
        labels = replace(discs.labels, classes=tuple("abcdef"[:classes]))
        return make_plan(replace(discs, case_count=cases, labels=labels), budget, "none").steps

    assert (
        steps(4) == steps(100) < steps(400) < steps(400, classes=5) < steps(10**4) == steps(10**6)
    )
    assert steps(4) < steps(4, budget=named_budget("full"))


def test_a_large_encoder_gets_a_smaller_input_and_fewer_steps_and_trains_few_blocks(discs):
    large = replace(DINOV2, widths=(1024,) * 24, strides=(14,) * 24, multiply_adds=1_600_000)
    small_plan, plan = (make_plan(discs, QUICK, encoder=encoder) for encoder in (DINOV2, large))
    assert plan.preprocessing["size"] == (112, 112)
    assert LEAST_STEPS <= plan.steps < small_plan.steps
    assert (plan.network.stages, plan.network.frozen_stages) == ([5, 11, 17], 12)


@pytest.mark.parametrize(("radii", "alters"), [([9, 10] * 4, True), ([3, 4, 8, 14] * 2, False)])
def test_organs_get_random_contrasts_and_lesions_keep_theirs(tmp_path, radii, alters):
    masks = [np.stack([disc(48, radius)] * 3) for radius in radii]
    write(tmp_path, [(0.2 + 0.5 * mask, mask) for mask in masks], (3, 1, 1))
    plan = make_plan(fingerprint(load_cases(tmp_path)), QUICK)
    assert ("GIN" in [step["type"] for step in plan.augmentations]) == alters


def test_a_scan_of_many_inputs_is_not_predicted_from_its_mirror_images_too(discs):
    deep = replace(discs, cases=tuple(replace(case, slices=130) for case in discs.cases))
    plans = [make_plan(sources, QUICK) for sources in (discs, deep)]
    assert [plan.mirror_axes for plan in plans] == [(-1, -2)] * 2
    assert [plan.averaged_axes for plan in plans] == [(-1, -2), ()]


def test_many_scans_get_fewer_tiles_but_keep_their_lesions(tmp_path):
    sources = fingerprint(load_cases(pictures(tmp_path, [disc(512, 12)] * 4)))
    few, some, many = (make_plan(replace(sources, case_count=n), QUICK) for n in (4, 300, 10**5))
    assert few.scan_inputs > 100 > some.scan_inputs > many.scan_inputs
    work = 168**2 * some.network.forward_work * (some.scan_inputs << len(some.averaged_axes))
    assert 0.5 < 300 * work / QUICK.scoring_work <= 1
    assert many.preprocessing["long_side"] * 24 / 512 >= 6


def test_a_scan_that_nearly_fits_an_input_is_seen_whole(tmp_path):
    plan = make_plan(fingerprint(load_cases(pictures(tmp_path, [disc(200, 40)] * 4))), QUICK)
    assert (plan.preprocessing["long_side"], plan.scan_inputs) == (168, 1)


def test_many_scans_are_not_predicted_from_their_mirror_images_too(discs):
    plans = [make_plan(replace(discs, case_count=n), QUICK) for n in (2000, 5000, 20000)]
    assert [plan.averaged_axes for plan in plans] == [(-1, -2), (-1,), ()]


def test_further_sequences_take_time_to_augment_and_so_leave_fewer_steps(discs):
    def steps(sequences):
        cases = [replace(c, units=c.units * sequences, is_volume=True) for c in discs.cases]
        sources = replace(discs, cases=tuple(cases), case_count=10**4)
        return make_plan(sources, QUICK, encoder=RESNET18).steps

    assert steps(1) > steps(2) > steps(4) > 1000
