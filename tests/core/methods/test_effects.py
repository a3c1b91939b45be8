"""Each method gives the outcome that it exists for, and plain training does not."""

import pytest
import torch
from torch.nn import functional as F

from dfq_mm.core import Method
from dfq_mm.core.contract.combined import class_and_settings
from dfq_mm.core.methods.jigen import distant_orders, shuffled
from tests.core import problems
from tests.core.problems import Discs, at_unseen_site, plain, train

# The unseen site's background is brighter than the sources' discs.
BRIGHTER = Discs(background=(0.38, 0.4, 0.42, 0.68), steps=120)
# The unseen site has the discs of two sources on the background of the third, which has none.
RECOMBINED = Discs(background=(0.3, 0.3, 0.7, 0.7), contrast=(0.2, 0.2, 0.0, 0.2))
RAGGED = Discs(noise=0.22, learned=0.4)
SHORTCUT, UNSTABLE = problems.BrightnessShortcut(), problems.UnstableFeature()
SHIFTED = problems.ShiftedSites(classes=2)


def independence(net):
    return problems.independence(net.encoder(net.problem.sample(90).inputs))


def roundness(net):
    """16 × area / perimeter² of the masks, which on a grid is 1 for a square and less if ragged."""
    masks = net.logits(net.problem.sample(300).inputs).argmax(1)
    perimeters = sum(masks.diff(dim=axis).abs().sum((1, 2)) for axis in (1, 2))
    return 1 / (perimeters**2 / (16 * masks.sum((1, 2)).clamp(min=1))).mean()


def alignment(net):
    """The cosine between an embedding and its class's weights, at all source sites."""
    batch = net.problem.sample(600)
    prototypes = net.classifier.weight[batch.labels]
    return F.cosine_similarity(net.encoder(batch.inputs), prototypes).mean()


def likelihood(net):
    """Of the true class of fresh cases, as a geometric mean."""
    batch = net.problem.sample(3000)
    return torch.exp(-net.task_loss(batch.inputs, batch.labels))


def knows_tile_order(net):
    """How often a linear map of the features, fitted afresh, names one of four orders."""
    orders = torch.randint(4, (800,))
    puzzles = shuffled(net.problem.sample(800).inputs, distant_orders(3)[orders])
    features = F.pad(net.encoder(puzzles), (0, 1), value=1.0).double()
    weights = features[:400].pinverse() @ F.one_hot(orders[:400]).double()
    return ((features[400:] @ weights).argmax(1) == orders[400:]).float().mean()


# Settings differ from the defaults only where those are sized for a far longer run.
LONG_INNER_STEP = dict(inner_lr=10.0, inner_clip=None, second_order=True)
EFFECTS = {
    "ETTA": ("ETTA", BRIGHTER, at_unseen_site, 0.6),
    "printed": (dict(type="ETTA", form="printed"), SHIFTED, alignment, 0.96),
    "authors": (dict(type="ETTA", form="authors", meta_lr=1e-2), SHIFTED, alignment, 0.96),
    "RDWT": ("RDWT", RAGGED, independence, 0.5),
    "MLDG": (dict(type="MLDG", **LONG_INNER_STEP), UNSTABLE, at_unseen_site, 0.62),
    "MixStyle": ("MixStyle", SHORTCUT, at_unseen_site, 0.6),
    "DSU": ("DSU", SHORTCUT, at_unseen_site, 0.4),
    "SWAD": ("SWAD", problems.NoisySteps(), likelihood, 0.29),
    "SAML": (dict(type="SAML", compactness_weight=0.7), RAGGED, roundness, 0.42),
    "FedDG": ("FedDG", RECOMBINED, at_unseen_site, 0.3),
    "RAM-DSIR": ("RAM-DSIR", RECOMBINED, at_unseen_site, 0.6),
    "SLAug": ("SLAug", BRIGHTER, at_unseen_site, 0.6),
    "MASF": (dict(type="MASF", global_weight=10.0), UNSTABLE, at_unseen_site, 0.65),
    "JiGen": (dict(type="JiGen", orders=3), problems.Gradient(), knows_tile_order, 0.75),
    "MetaReg": ("MetaReg", UNSTABLE, at_unseen_site, 0.65),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_the_method_clears_a_bar_that_plain_training_does_not(name):
    method, problem, measure, bar = EFFECTS[name]
    assert measure(train(problem, method)) > bar > measure(plain(problem))


def test_epi_fcrs_features_suit_even_a_classifier_that_was_never_trained():
    problem = problems.ShiftedSites(classes=6, steps=300)
    episodic, batch = train(problem, "Epi-FCR"), problem.sample(600)

    def accuracy(net):
        features = net.encoder(batch.inputs)
        logits = episodic.methods["EpiFCR"].untrained.run(lambda: episodic.classifier(features))
        return (logits.argmax(1) == batch.labels).float().mean()

    assert accuracy(episodic) > 0.75 > accuracy(plain(problem))


def test_every_shipped_method_has_such_a_check():
    checked = {class_and_settings(method)[0].__name__ for method, *_ in EFFECTS.values()}
    ours = (kind for kind in Method.__subclasses__() if kind.__module__.startswith("dfq_mm.core"))
    assert {kind.__name__ for kind in ours} <= {*checked, "EpiFCR"}
