"""The decoder of DFQ (Bi et al., AAAI 2024)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine.logging import MessageHub
from mmseg.registry import MODELS
from torch import Tensor, nn

from dfq_mm.core import WhiteningSettings, standardize
from dfq_mm.core.whitening import pairs_over_papers
from dfq_mm.engine.checkpoints.saved_config import HEAD_REDUCTION
from dfq_mm.seg.feature_queries import FeatureQueryBlock
from dfq_mm.seg.fusion_head import FusionHead

_PAPER_HEADS = (2, 5, 8)


def _default_heads(widths: Sequence[int]) -> list[int]:
    """The paper's counts, each lowered until it divides its stage's channels."""
    limits = [_PAPER_HEADS[min(stage, 2)] for stage in range(len(widths))]
    return [
        max(heads for heads in range(1, limit + 1) if width % heads == 0)
        for width, limit in zip(widths, limits, strict=True)
    ]


@MODELS.register_module()
class DFQHead(FusionHead):
    """Standardises each stage, lets the deep ones query the first, fuses them, and adds RDWT.

    It takes any backbone with two or more feature maps, and any input size.

    Args:
        in_channels: of each stage. Other settings count the stages from the finest.
        decoupled_stages: the stages, counted from 0, that are standardised and whitened (Table 5);
            by default all. ``[]`` leaves the feature queries alone (Table 4).
        rdwt_weight: λ. An ``RDWTLossHook`` replaces this term.
        rdwt_stages: the stages that the loss acts on, if not the decoupled ones.
        rdwt_kind: ``"rdwt"``, or ``"dwt"`` for Eq. 4 on the stages before standardisation.
        rdwt_reduction: one of ``WhiteningSettings``. By default the paper's ``"sum"``, but
            ``"relative"`` on a wider backbone than the paper's, where the sum would swamp the task.
        num_heads, pool_ratios: for each stage but the first; by default 2, 5, 8 and 2, 4, 8.
        mlp_ratio, drop_path_rate: of the query blocks.
        **options: ``FusionHead``'s.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 768,
        *,
        decoupled_stages: Sequence[int] | None = None,
        rdwt_weight: float = 1e-4,
        rdwt_stages: Sequence[int] | None = None,
        rdwt_kind: str = "rdwt",
        rdwt_reduction: str | None = None,
        num_heads: Sequence[int] | None = None,
        pool_ratios: Sequence[int] | None = None,
        mlp_ratio: int = 4,
        drop_path_rate: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, channels, **options)
        shallow, *deep = self.in_channels
        num_heads = num_heads or _default_heads(deep)
        pool_ratios = pool_ratios or [2 ** (stage + 1) for stage in range(len(deep))]
        if not deep or not len(deep) == len(num_heads) == len(pool_ratios):
            raise ValueError(
                "DFQHead needs two or more stages, and num_heads and pool_ratios for each but the "
                f"first; it got in_channels={in_channels}, {num_heads} and {pool_ratios}"
            )
        self.decoupled = WhiteningSettings(stages=decoupled_stages).chosen_stages(len(in_channels))
        stages = self.decoupled if rdwt_stages is None else rdwt_stages
        wide = pairs_over_papers(in_channels) > 1
        reduction = rdwt_reduction or ("relative" if wide else "sum")
        self.whitening = WhiteningSettings(rdwt_weight, stages, rdwt_kind, reduction)
        self._follows_run = wide and not rdwt_reduction
        self.whitening.chosen_stages(len(in_channels))
        self.queries = nn.ModuleList(
            FeatureQueryBlock(width, shallow, heads, pool, mlp_ratio, drop_path_rate)
            for width, heads, pool in zip(deep, num_heads, pool_ratios, strict=True)
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        shallow, *deep = (
            standardize(stage).to(stage.dtype) if index in self.decoupled else stage
            for index, stage in enumerate(self._transform_inputs(inputs))
        )
        answers = [block(stage, shallow) for block, stage in zip(self.queries, deep, strict=True)]
        return self.cls_seg(self.fuse([shallow, *answers]))

    def loss(
        self, inputs: Sequence[Tensor], batch_data_samples: list[Any], train_cfg: Any
    ) -> dict[str, Tensor]:
        losses = super().loss(inputs, batch_data_samples, train_cfg)
        if self._follows_run:
            # A runner resumes after it has built the model, so only now is its record there.
            self._follows_run, hub = False, MessageHub.get_current_instance()
            hub.update_info(HEAD_REDUCTION, hub.get_info(HEAD_REDUCTION, "relative"))
            self.whitening = replace(self.whitening, reduction=hub.get_info(HEAD_REDUCTION))
        if self.whitening.active:
            task_loss = sum(value.mean() for name, value in losses.items() if "loss" in name)
            losses["loss_rdwt"] = self.whitening.loss(self._transform_inputs(inputs), task_loss)
        return losses
