import shutil

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dfq_mm.data.layouts import load_cases
from dfq_mm.engine.run.training import train
from dfq_mm.metrics.results import read_results
from tests.runs import tiny_config


@HOOKS.register_module()
class AddsACase(Hook):
    def __init__(self, pairs):
        self.pairs = pairs

    def after_train(self, runner):
        for old, new in self.pairs:
            shutil.copy(old, new)


def test_a_run_scores_the_cases_that_it_began_with_and_the_next_sees_more(tiny_sites, tmp_path):
    data = shutil.copytree(tiny_sites("fundus"), tmp_path / "data")
    table = load_cases(data)
    tested = [case for case in table.of_site("Domain1") if case.split == "test"]
    pairs = [[str(p), str(p.with_stem("late"))] for p in (tested[0].image, tested[0].mask)]
    cfg = tiny_config(data, tmp_path / "run", iterations=1, target_site="Domain1")
    cfg.custom_hooks = [dict(type="AddsACase", pairs=pairs)]
    scored = {row.case for row in read_results(train(cfg).work_dir).rows}
    assert scored == {case.name for case in tested}
    assert len(load_cases(data).cases) == len(table.cases) + 1
