"""Our resampling and our bf16 network, against nnU-Net's own."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.inference.export_prediction import (
    convert_predicted_logits_to_segmentation_with_correct_shape,
)
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.profiler import ProfilerActivity, profile

from dfq_mm.data.scans import scan_from_array
from dfq_mm.data.slicing import Slicing
from dfq_mm.inference.logits import output_probabilities
from nnunet_plugin.models import bf16
from nnunet_plugin.models.resampling import slices_at
from nnunet_plugin.models.scans import PreprocessedScan
from tests.nnunet_plugin import tiny


def random_predictor(rng):
    axes, regions = rng.choice([2, 3]), rng.random() < 0.5
    configuration = tiny.configuration(axes, False, 2, 16, (4, 4))
    configuration |= {"preprocessor_name": "DefaultPreprocessor"}
    configuration["spacing"] = rng.choice([0.8, 1, 1.3, 4], axes).tolist()
    for part in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{part}"] = "resample_data_or_seg_to_shape"
        order = int(rng.choice([1, 1, 1, 3])) if part == "probabilities" else 1
        configuration[f"resampling_fn_{part}_kwargs"] = {"is_seg": part == "seg", "order": order}
        configuration[f"resampling_fn_{part}_kwargs"] |= {"order_z": 0, "force_separate_z": None}
    forward = rng.permutation(3)
    plans = PlansManager(
        {"transpose_forward": forward.tolist(), "transpose_backward": forward.argsort().tolist()}
        | {"configurations": {"tiny": configuration}, "label_manager": "LabelManager"}
        | {"foreground_intensity_properties_per_channel": {"0": {}}}
    )
    description = {"labels": tiny.REGIONS if regions else tiny.CLASSES}
    description |= {"regions_class_order": [1, 2]} if regions else {}
    return SimpleNamespace(
        plans_manager=plans,
        configuration_manager=plans.get_configuration("tiny"),
        label_manager=plans.get_label_manager(description),
        dataset_json=description,
    )


@pytest.mark.parametrize("seed", range(24))
def test_slices_are_nnunets_probabilities_however_a_scan_is_turned_and_cropped(seed):
    rng = np.random.default_rng(seed)
    predictor = random_predictor(rng)
    array = np.pad(rng.random(rng.integers(6, 12, 3)) + 1, rng.integers(0, 3, (3, 2)))
    scan = scan_from_array(array, rng.choice([0.7, 1, 1.6, 5], 3).tolist())
    reverse = tuple(np.flatnonzero(rng.random(3) < 0.5).tolist())
    turn = Slicing(order=tuple(rng.permutation(3).tolist()), reverse=reverse)
    prepared, labels = PreprocessedScan(scan, [array], predictor, turn), predictor.label_manager
    logits = torch.tensor(rng.normal(0, 2, (labels.num_segmentation_heads, *prepared.grid))).half()

    ours = np.stack(list(prepared.slices(logits)), axis=1)
    managers = predictor.plans_manager, predictor.configuration_manager, labels
    _, stock = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits, *managers, prepared._properties, True, num_threads_torch=1
    )
    expected = np.stack([turn.undo(volume) for volume in stock])
    np.testing.assert_allclose(output_probabilities(ours, labels.has_regions), expected, atol=2e-3)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)])
def test_a_slice_of_turned_or_unpadded_logits_is_taken_without_copying_the_volume(axes):
    logits = torch.zeros(2, 66, 64, 64)[:, 1:-1].permute(axes)
    slices = slices_at(logits, [np.arange(63) + 0.5] * 3, np.zeros(2))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        next(slices)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < logits.nbytes / 8


@pytest.mark.parametrize(("axes", "residual"), [(2, False), (3, False), (3, True)])
def test_the_bf16_network_takes_each_folds_weights_and_stays_near_fp32(axes, residual, monkeypatch):
    def new_network():
        plan = tiny.configuration(axes, residual, 2, 16, (8, 16))["architecture"]
        network = get_network_from_plans(
            *copy.deepcopy(plan).values(), 1, 3, deep_supervision=False
        )
        for weights in network.parameters():
            weights.data += 0.1 * torch.randn_like(weights)
        return network.eval()

    torch.manual_seed(0)
    fold, cpu = new_network(), torch.device("cpu")
    assert bf16.for_predicting(fold, cpu) is fold
    monkeypatch.setattr(bf16, "bf16_on_cpu", lambda device: True)
    halved = bf16.for_predicting(new_network(), cpu)
    halved.load_state_dict(fold.state_dict())
    for patches in (torch.randn(count, 1, *[16] * axes) for count in (1, 2)):
        with torch.inference_mode():
            found, expected = halved(patches), fold(patches)
        assert 0 < (found - expected).std() < 0.03 * expected.std()


def test_the_norm_is_right_for_a_large_patch_that_is_mostly_air():
    features = torch.full((1, 8, 96, 96, 96), 1.3)
    features[:, :, :30] = torch.randn(8, 30, 96, 96, generator=torch.Generator().manual_seed(0))
    stock, layout = torch.nn.InstanceNorm3d(8), torch.channels_last_3d
    found = bf16._Norm(stock)(features.contiguous(memory_format=layout))
    torch.testing.assert_close(found, stock(features), atol=1e-3, rtol=0)
