"""ETTA-SE (Li et al., 2021): episodes with mixed task sampling and embedding alignment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, StrictBool
from torch import Tensor

from dfq_mm.core.augment.base import uniform
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.second_adam import SecondAdam
from dfq_mm.core.episodes.authors import authors_alignment, cosine_logits, keep_cosine
from dfq_mm.core.episodes.embeddings import alignment_losses, check_classifier, embedded_by
from dfq_mm.core.episodes.projection import Projection
from dfq_mm.core.episodes.step import EpisodeSettings, episodic_losses
from dfq_mm.core.episodes.synthetic_sites import Alteration, synthetic_site
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.settings import Count, checked


@dataclass(frozen=True)
class _Form:
    """A form's defaults."""

    sample_weight: float
    prototype_weight: float
    adapt: Literal["all", "classifier", "projection"]
    alter: float = 0.0
    held_out_share: Sequence[float] = (0.0, 1.0)


_FORMS = {
    "projected": _Form(0.1, 0.05, "projection", alter=0.5),
    "printed": _Form(1.0, 0.5, "all"),
    # They sum prototype alignment over 120 samples. As a mean it weighs 6, or 60 in a classifier.
    "authors": _Form(1.0, 6.0, "classifier", held_out_share=(0.0, 0.3, 0.5, 0.7, 1.0)),
}
_AUTHORS_CLIP = 2.0
_PIXELS = 4096
# Of the meta-train samples, those that come from synthesised sites too.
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
        usual = _FORMS[self.form]
        if adapt == "projection" and meta_test_weight is not None:
            raise ValueError("meta_test_weight needs an adapted network: leave out adapt")
        adapt = adapt or usual.adapt
        if adapt == "projection" and self.form != "projected":
            raise ValueError(f"the {self.form} form has no projection to adapt")
        self.settings = EpisodeSettings(
            inner_lr,
            inner_clip,
            second_order,
            "all" if adapt == "projection" else adapt,
            usual.sample_weight if sample_weight is None else sample_weight,
            usual.prototype_weight if prototype_weight is None else prototype_weight,
            meta_test_weight,
            temperature,
            _PIXELS if max_pixels == "auto" else max_pixels,
        )
        # The task loss of an adapted network, asked for or all that is left, takes a second pass.
        adapts_network = meta_test_weight is not None or (inner_lr > 0 and not self.settings.aligns)
        self._one_pass = adapt == "projection" and not adapts_network
        self._usual_pixels, self._usual_weight = max_pixels == "auto", prototype_weight is None
        self._align: Callable[..., tuple[Tensor, Tensor]] = alignment_losses
        self.alter, self.meta_lr = usual.alter if alter is None else alter, meta_lr
        self.alteration = alteration
        self.least_sites = 1 if self.alter else 2
        share = usual.held_out_share if held_out_share is None else held_out_share
        self._composition = share, samples_per_site, meta_test_size
        self.states_sizes = bool(samples_per_site or meta_test_size)
        self.batches(2, 2)

    @property
    def defaults_in_use(self) -> dict[str, Any]:
        altered = {"alteration": self.alteration} if self.alter else {}
        return {"form": self.form, **altered}

    @property
    def owns_passes(self) -> bool:
        return not self._one_pass

    @property
    def second_order(self) -> bool:
        return self.settings.second_order and self.owns_passes

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.filling(sites, size, *self._composition)

    def attach(self, net: Net) -> None:
        assert net.episode is not None
        self.shape = net.episode
        if self.alter:
            self._attach_synthesis(net)
        if self.form != "projected" and self._usual_pixels and not net.fills_memory:
            self.settings = replace(self.settings, max_pixels=None)
        if self.settings.aligns or self.form == "authors":
            check_classifier(net.classifier)
        if self.form == "projected" and self.settings.aligns:
            self._attach_projection(net)
        elif self.form == "authors":
            self._attach_authors(net)

    def _attach_synthesis(self, net: Net) -> None:
        if self.alteration != "auto":
            self.synthesis = self.alteration
        elif net.is_colour:
            self.synthesis = "colour"
        else:
            self.synthesis = "contrast" if net.shows_organs else "grey"
        # Three channels that a host takes for colours and the user does not are three slices.
        self._sequences = 1 if net.is_colour else net.sequences

    def describe(self, net: Net) -> str:
        real = f"the {net.sites} source sites" if net.sites > 1 else "the one source site"
        if not self.alter:
            return f"The meta-test is drawn from {real}."
        return f"The meta-test is synthesised from {real}, by the {self.synthesis} alteration."

    def _attach_projection(self, net: Net) -> None:
        outputs, features = net.classifier.get_parameter("weight").shape[:2]
        self.projection = Projection(features, outputs, net.sigmoid)
        self._align = self.projection.forward
        self.tap = net.watch(net.classifier)
        if self.settings.meta_test_weight is None:
            # In two passes as in one, each sample counts alike in the task loss.
            weight = self.shape.meta_test_size / self.shape.meta_train_size
            self.settings = replace(self.settings, meta_test_weight=weight)

    def _attach_authors(self, net: Net) -> None:
        settings, sites = self.settings, self.shape.train_sites
        factor = 10 if net.task == "classification" and self._usual_weight else 1
        # Their inner gradient is that of the sum over the meta-train sites.
        self.settings = replace(
            settings,
            inner_lr=settings.inner_lr * sites,
            inner_clip=settings.inner_clip and settings.inner_clip / sites,
            prototype_weight=settings.prototype_weight * factor,
        )
        self._align = partial(alignment_losses, alignment=authors_alignment)
        net.hook(net.classifier, partial(cosine_logits, net.classifier))
        self.meta_adam = SecondAdam(net.module.parameters(), self.meta_lr, _AUTHORS_CLIP)

    def prepare(self, net: Net, batch: Batch) -> Batch:
        if not self.alter:
            return batch
        site = synthetic_site(self.synthesis, self.alter, self._sequences)
        cut, share = self.shape.meta_train_size, _SYNTHESISED_SHARE[self.synthesis]
        if not share:
            meta_train, meta_test = batch.inputs[:cut], net.augmented(batch[cut:], site).inputs
        else:
            real, altered = batch.inputs[:cut], net.augmented(batch, site).inputs
            meta_train = torch.where(uniform(real, 0, 1) < share, altered[:cut], real)
            meta_test = altered[cut:]
        inputs = batch.inputs.clone()
        inputs[:cut], inputs[cut:] = meta_train, meta_test
        return replace(batch, inputs=inputs)

    def losses(self, net: Net, batch: Batch) -> Terms:
        """Where no weight of the network is adapted, one plain pass holds the whole episode."""
        settings = self.settings
        if self.owns_passes or not settings.aligns:
            return {}
        alignments = self.projection(
            embedded_by(net.classifier, self.tap.input),
            net.targets(batch.labels),
            self.shape,
            sigmoid=net.sigmoid,
            temperature=settings.temperature,
            max_pixels=settings.max_pixels,
            inner=settings,
        )
        return settings.weighted(*alignments)

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        """Eq. 2: the task loss on the meta-train, and the meta loss after the inner step."""
        added: Terms = {}
        on_meta_test: list[Tensor] = []

        def forward(_whole: slice) -> None:
            if self.settings.task_weight_on_meta_test > 0:
                on_meta_test.append(
                    net.loss_of_part(batch, slice(self.shape.meta_train_size, None))
                )
            else:
                net.logits(batch.inputs)

        def task_loss(part: slice) -> Tensor:
            chosen = batch[part]
            if on_meta_test:
                return on_meta_test.pop()
            if part.start:
                return net.task_loss(chosen.inputs, chosen.labels, chosen.samples)
            terms = objective(chosen)
            added.update({name: term.detach() for name, term in terms.items() if name != "task"})
            return torch.stack(list(terms.values())).sum()

        meta = episodic_losses(
            net.module,
            net.classifier,
            task_loss=task_loss,
            forward=forward,
            labels=net.targets(batch.labels),
            shape=self.shape,
            settings=self.settings,
            sigmoid=net.sigmoid,
            loss_scale=net.loss_scale,
            trained=objective.parameters(),
            align=self._align,
        )
        # The added terms' gradients are within the task's, and their values are listed apart.
        task = meta.pop("task") - sum(added.values())
        if self.form == "authors" and meta:
            self.meta_adam.minimise(torch.stack(list(meta.values())).sum(), net.loss_scale)
            meta = {name: term.detach() for name, term in meta.items()}
        return {"task": task, **added, **meta}

    def after_step(self, net: Net) -> None:
        if self.form == "authors":
            self.meta_adam.step()
            keep_cosine(net.classifier)
