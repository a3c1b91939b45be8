import numpy as np
import pytest

from dfq_mm.metrics.learning_curve import VALIDATIONS, advice_on_length, learning_chart
from dfq_mm.metrics.run_records import LOSSES, IterationLog

STEPS = np.arange(1, 6) * 200


@pytest.mark.parametrize(
    ("name", "scores", "cases", "words"),
    [
        ("dice", [50, 60, 70, 74, 75], 5, "rose by 5.0 points after step 600, so more steps would"),
        ("dice", [50, 60, 70, 74, 75], 5, "--max-iters 2000"),
        ("dice", [80, 88, 84, 88, 88.5], 5, "unlikely to help"),
        ("dice", [80, 88, 86, 85, 84], 5, "fell by 4.0 points after step 600, so more steps are"),
        ("dice", [0, 0, 0, 0, 0], 5, "still low: check the labels"),
        ("accuracy", [50, 52, 50, 51, 52], 100, "still low: check the labels"),
        ("accuracy", [70, 80, 80, 80, 90], 10, "too few to tell"),
        ("accuracy", [70, 80, 80, 80, 90], 100, "would probably help"),
    ],
)
def test_the_advice_follows_the_curve(name, scores, cases, words):
    assert words in advice_on_length(name, (STEPS, np.array(scores, float)), cases)


def test_the_chart_has_the_logged_values(tmp_path):
    losses, validations = (IterationLog(tmp_path / name, 0) for name in (LOSSES, VALIDATIONS))
    for step in (1, 2, 3):
        losses.append(step, {"loss": 1 / step})
        validations.append(step, {"dice": step / 4, "cases": 7})
    above, below = learning_chart(tmp_path).axes
    assert above.lines[0].get_ydata() == pytest.approx([1, 1 / 2, 1 / 3])
    assert below.lines[0].get_ydata() == pytest.approx([25, 50, 75])
    assert "7 cases" in below.get_title()
