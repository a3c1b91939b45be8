import numpy as np
import pytest

from tests.nnunet_plugin.tiny import started, write_cases
from tests.outcomes import RIVALS


@pytest.mark.parametrize(
    "plan", [dict(axes=2, batch_size=3), dict(axes=3, batch_size=2, regions=True, ignore=True)]
)
@pytest.mark.parametrize("name", RIVALS)
def test_each_rival_lowers_nnunets_loss(folders, name, plan):
    write_cases(folders, "ABC", ignore=plan.get("ignore", False))
    trainer = started("DG", {"methods": [name]}, widths=(4, 4, 4), side=8, **plan)
    loaded = next(trainer.dataloader_train)
    batch = trainer.net.batch(loaded)
    before = trainer.net.task_loss(batch.inputs, batch.labels).item()
    steps = [trainer.train_step(loaded) for _ in range(10)]
    assert np.isfinite([list(step.values()) for step in steps]).all()
    assert trainer.net.task_loss(batch.inputs, batch.labels).item() < before - 0.01
