"""ETTA-SE (Li et al., 2021): episodes with mixed task sampling and embedding alignment."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, StrictBool

from dfq_mm.core.augment.base import uniform
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.synthetic_sites import Alteration, synthetic_site
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.methods.etta.authors import AuthorsForm
from dfq_mm.core.methods.etta.printed import PrintedForm
from dfq_mm.core.methods.etta.projected import ProjectedForm
from dfq_mm.core.settings import Count, checked

# The share of the meta-train that is synthesised too, as all of the meta-test is.
_SYNTHESISED_SHARE = {"colour": 0.0, "grey": 0.5, "contrast": 0.5}


class ETTA(Method):
    """Takes one episode in each step. A setting that is ``None`` has its form's default.

    Args:
        form: ``"projected"`` is ours, ``"printed"`` the paper's, ``"authors"`` their code's.
        adapt: what the inner step changes: ``"projection"``, which needs no second pass through
            the network, ``"classifier"`` or ``"all"``.
        alter: how far a synthesised site's appearance is from a real one's; 0 synthesises none.
        alteration: how sites are synthesised. ``"auto"`` is ``"colour"`` for colour pictures,
            ``"contrast"`` for volumes of organs under nnU-Net, and otherwise ``"grey"``.
        meta_lr: the rate of the second Adam, in the authors' form.
        max_pixels: by default 4,096, or in the other two forms all, unless memory is tight.
        held_out_share, samples_per_site, meta_test_size: see ``MixedTasks.filling``.
        inner_lr, inner_clip, second_order, temperature: see ``EpisodeSettings``.
        sample_weight, prototype_weight, meta_test_weight: see ``EpisodeSettings``.
    """

    @checked
    def __init__(
        self,
        form: Literal["projected", "printed", "authors"] | None = None,
        *,
        inner_lr: NonNegativeFloat = 5e-5,
        inner_clip: PositiveFloat | None = 2.0,
        second_order: StrictBool = False,
        adapt: Literal["all", "classifier", "projection"] | None = None,
        sample_weight: NonNegativeFloat | None = None,
        prototype_weight: NonNegativeFloat | None = None,
        meta_test_weight: NonNegativeFloat | None = None,
        temperature: PositiveFloat = 0.1,
        max_pixels: Count | Literal["auto"] | None = "auto",
        alter: NonNegativeFloat | None = None,
        alteration: Alteration | Literal["auto"] = "auto",
        meta_lr: PositiveFloat = 5e-5,
        held_out_share: float | Sequence[float] | None = None,
        samples_per_site: Count | None = None,
        meta_test_size: Count | None = None,
    ) -> None:
        super().__init__()
        self.form = form or "projected"
        if adapt == "projection" and self.form != "projected":
            raise ValueError(f"the {self.form} form has no projection to adapt")
        optional = dict(adapt=adapt, sample_weight=sample_weight, prototype_weight=prototype_weight)
        stated = {
            "inner_lr": inner_lr,
            "inner_clip": inner_clip,
            "second_order": second_order,
            "meta_test_weight": meta_test_weight,
            "temperature": temperature,
            **{key: value for key, value in optional.items() if value is not None},
            **({} if max_pixels == "auto" else {"max_pixels": max_pixels}),
        }
        forms = {
            "projected": ProjectedForm,
            "printed": PrintedForm,
            "authors": partial(AuthorsForm, meta_lr=meta_lr),
        }
        self._form: PrintedForm = forms[self.form](stated)  # type: ignore[operator]
        self.alter, self.alteration = self._form.alter if alter is None else alter, alteration
        self.least_sites = 1 if self.alter else 2
        share = self._form.held_out_share if held_out_share is None else held_out_share
        self._composition = share, samples_per_site, meta_test_size
        self.states_sizes = bool(samples_per_site or meta_test_size)
        self.batches(2, 2)  # Refuses a wrong held_out_share before any data is read.

    @property
    def defaults_in_use(self) -> dict[str, Any]:
        altered = {"alteration": self.alteration} if self.alter else {}
        return {"form": self.form, **altered}

    @property
    def owns_passes(self) -> bool:
        return self._form.owns_passes

    @property
    def second_order(self) -> bool:
        return self._form.settings.second_order and self.owns_passes

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.filling(sites, size, *self._composition)

    def attach(self, net: Net) -> None:
        if self.alter:
            self._attach_synthesis(net)
        for name, module in self._form.attach(net).items():
            self.add_module(name, module)

    def _attach_synthesis(self, net: Net) -> None:
        if self.alteration != "auto":
            self.synthesis = self.alteration
        elif net.is_colour:
            self.synthesis = "colour"
        else:
            self.synthesis = "contrast" if net.shows_organs else "grey"
        # Under a grey alteration, colour channels change alike, as one image's slices do.
        self._sequences = 1 if net.is_colour else net.sequences

    def describe(self, net: Net) -> str:
        real = f"the {net.sites} source sites" if net.sites > 1 else "the one source site"
        if not self.alter:
            return f"The meta-test is drawn from {real}."
        return f"The meta-test is synthesised from {real}, by the {self.synthesis} alteration."

    def prepare(self, net: Net, batch: Batch) -> Batch:
        if not self.alter:
            return batch
        assert net.episode is not None
        site = synthetic_site(self.synthesis, self.alter, self._sequences)
        cut, share = net.episode.meta_train_size, _SYNTHESISED_SHARE[self.synthesis]
        if not share:
            meta_train, meta_test = batch.inputs[:cut], net.augmented(batch[cut:], site).inputs
        else:
            real, altered = batch.inputs[:cut], net.augmented(batch, site).inputs
            meta_train = torch.where(uniform(real, 0, 1) < share, altered[:cut], real)
            meta_test = altered[cut:]
        inputs = batch.inputs.clone()
        inputs[:cut], inputs[cut:] = meta_train, meta_test
        return replace(batch, inputs=inputs)

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        meta_train, meta = self._form.episode(net, batch, objective)
        return meta_train | meta

    def losses(self, net: Net, batch: Batch) -> Terms:
        return self._form.losses(net, batch)

    def after_step(self, net: Net) -> None:
        self._form.after_step(net)
