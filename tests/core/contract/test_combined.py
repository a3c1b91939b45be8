import sys

import pytest
import torch
from torch import nn

from dfq_mm.core import Method
from dfq_mm.core.contract.combined import Methods
from dfq_mm.core.contract.earlier_defaults import upgraded_record
from dfq_mm.core.methods.etta import ETTA
from tests.core.toy import ToyRun, toy_batch


class PullsItsOwn(Method):
    def __init__(self, goal=1.0):
        super().__init__()
        self.goal, self.value = goal, nn.Parameter(torch.zeros(()))

    def losses(self, net, batch):
        return {"pull": (self.value - self.goal) ** 2}


class OnlyClassifies(Method):
    tasks = ("classification",)


@pytest.mark.parametrize("others", [[], ["ETTA"], ["MLDG"], [dict(type="ETTA", form="authors")]])
def test_a_methods_own_parameters_are_optimised_under_any_passes(others):
    run = ToyRun([*others, dict(type="PullsItsOwn", goal=2)])
    run.step(toy_batch())
    assert run.methods["PullsItsOwn"].value.item() == pytest.approx(0.1 * 2 * 2)


def test_the_network_and_the_optimiser_are_left_as_the_host_made_them():
    run, stock = ToyRun(["ETTA", "MixStyle", "RDWT"]), ToyRun([])
    run.step(toy_batch())
    assert run.network.state_dict().keys() == stock.network.state_dict().keys()
    assert run.methods.without_own(run.optimizer.state_dict()) == stock.optimizer.state_dict()
    run.methods.detach()
    assert run.optimizer.state_dict() == stock.optimizer.state_dict()
    assert not any(module._forward_hooks for module in run.network.modules())


def test_a_resumed_run_keeps_its_form_and_one_with_no_record_has_the_first():
    authors = ToyRun([dict(type="ETTA", form="authors"), "RDWT"]).methods.record()
    unrecorded = upgraded_record({}, ["ETTA", "RDWT"])
    for saved, expected in ((authors, ("authors", "relative")), (unrecorded, ("printed", "sum"))):
        methods = ToyRun(["ETTA", "RDWT"], saved=saved).methods
        assert (methods["ETTA"].form, methods["RDWT"].settings.reduction) == expected
        with pytest.raises(ValueError, match="ETTA in another form"):
            ToyRun([dict(type="ETTA", form="projected"), "RDWT"], saved=saved)
    with pytest.raises(ValueError, match="began with the methods"):
        ToyRun(["ETTA", "DSU"], saved=authors)


def test_a_subclass_resumes_with_its_parents_earlier_default():
    class Inheriting(ETTA): ...

    stored = ToyRun([Inheriting]).methods.record()
    del stored["defaults"]["Inheriting"]["alteration"]
    resumed = ToyRun([Inheriting], saved=upgraded_record(stored, [Inheriting])).methods
    assert resumed["Inheriting"].defaults_in_use == {"form": "projected", "alteration": "colour"}


def test_a_subclass_that_fixes_a_setting_resumes():
    class Printed(ETTA):
        def __init__(self):
            super().__init__("printed")

    assert ToyRun([Printed], saved=ToyRun([Printed]).methods.record()).methods.owner == "Printed"


def test_one_methods_own_pass_does_not_change_what_the_next_one_sees():
    class LooksElsewhere(Method):
        def losses(self, net, batch):
            net.logits(-batch.inputs)
            return {}

    alone, after = (
        ToyRun(specs).terms(toy_batch()) for specs in (["RDWT"], [LooksElsewhere, "RDWT"])
    )
    assert after["rdwt"] == alone["rdwt"]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["ETTA", "MLDG"], "ETTA and MLDG cannot be combined"),
        (["DSU", "DSU"], "DSU is among the methods twice"),
        (["OnlyClassifies"], "OnlyClassifies is for classification"),
        ([dict(prob=1)], "has no type"),
        ([dict(type="MixStyle", prop=1)], "Did you mean MixStyle.prob"),
        ([dict(type="MixStyle", prob=2)], "MixStyle.prob is 2"),
        ([dict(type="DSU", stages=[5])], "DSU: stages is .5., but the encoder has 2"),
        ([dict(type="DSU", stages=["encoder.7"])], "It has: encoder.0, encoder.1"),
        ([dict(type="ETTA", form="printed", adapt="projection")], "no projection"),
        (["no_such.Module"], "cannot import the method no_such.Module.*PYTHONPATH"),
        (["collections.Counter"], "not a subclass of dfq_mm.core.Method"),
    ],
)
def test_a_wrong_list_is_refused_by_name(specs, message):
    with pytest.raises(ValueError, match=message):
        ToyRun(specs)


@pytest.mark.parametrize("settings", [{"form": "printed"}, {"form": "authors"}, {"alter": 0}])
def test_one_site_is_too_few_for_episodes_that_synthesise_none(settings):
    with pytest.raises(ValueError, match="ETTA needs two source sites"):
        Methods([{"type": "ETTA", **settings}]).batches(1, 6)


def test_an_installed_package_registers_a_name_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "lab.py").write_text("from dfq_mm.core import Method\nclass LabsOwn(Method): ...")
    (info := tmp_path / "lab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lab\nVersion: 1")
    (info / "entry_points.txt").write_text("[dfq_mm.methods]\nLabsOwn = lab:LabsOwn")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(Methods(["LabsOwn"])["LabsOwn"], sys.modules.pop("lab").LabsOwn)
