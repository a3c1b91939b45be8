import numpy as np
import pytest

from dfq_mm.core.contract.watchdog import Watchdog

STUCK, LEARNING = np.linspace(1.5, 1.2, 400), np.geomspace(1.5, 1e-3, 400)


@pytest.mark.parametrize(
    ("task", "term", "warns"),
    [
        (STUCK, np.full(400, 2.0), True),
        (STUCK, np.full(400, 0.5), False),
        (STUCK, np.r_[np.full(60, 9.0), np.zeros(340)], False),
        (LEARNING, np.full(400, 0.5), False),
        (LEARNING, np.full(400, 50.0), True),
    ],
)
def test_a_term_that_outweighs_the_task_for_long_is_named_once_with_its_remedy(task, term, warns):
    said = []
    watchdog = Watchdog(400, said.append)
    for loss, value in zip(task, term, strict=True):
        watchdog.losses(loss, {"sample_alignment": value})
    assert ["Lower sample_weight" in message for message in said] == [True] * warns


def test_background_only_is_named_once_the_run_has_had_its_chance():
    said = []
    watchdog = Watchdog(400, said.append)
    for iteration, blank in ((40, True), (120, False), (200, True), (400, True)):
        watchdog.validated(iteration, blank)
    assert [message.split(".")[0] for message in said] == [
        "After 200 steps, validation predicts background only"
    ]
