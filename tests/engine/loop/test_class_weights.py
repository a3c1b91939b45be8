import pytest
import torch
from mmpretrain.models import CrossEntropyLoss
from torch.nn import functional as F

from dfq_mm.engine.loop.class_weights import class_weights_on_device
from dfq_mm.engine.loop.sync_probe import SyncProbe

LOGITS = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 2, 1])


def test_the_loss_is_the_weighted_one_and_follows_a_change_of_the_weights():
    loss = CrossEntropyLoss(class_weight=[1.0, 1.0, 3.0])
    with class_weights_on_device(loss):
        for weight in (0.5, 2.0):
            loss.class_weight[0] = weight
            each = -LOGITS.log_softmax(1)[range(5), LABELS] * torch.tensor([weight, 1, 3])[LABELS]
            assert loss(LOGITS, LABELS).item() == pytest.approx(each.mean().item())
    assert "forward" not in vars(loss)


def test_both_weights_of_a_sigmoid_loss_are_sent_once():
    weights = dict(class_weight=[1.0, 2.0, 3.0], pos_weight=[4.0, 1.0, 0.5])
    loss = CrossEntropyLoss(use_sigmoid=True, **weights)
    truth = F.one_hot(LABELS)
    with SyncProbe(LOGITS.device) as stock:
        expected = loss(LOGITS, truth)
    with class_weights_on_device(loss):
        loss(LOGITS, truth)
        with SyncProbe(LOGITS.device) as probe:
            found = loss(LOGITS, truth)
    torch.testing.assert_close(found, expected)
    assert (stock.obstacle, probe.obstacle) == ("it sends Python numbers to the device", None)
