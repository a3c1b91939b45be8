"""MLDG (Li et al., AAAI 2018)."""

from typing import Any

from dfq_mm.core.methods.etta import ETTA


class MLDG(ETTA):
    """The task loss on the meta-train, plus that on a held-out site after an inner step.

    That is ETTA-SE as printed, without mixed tasks and alignment. The settings are ``ETTA``'s.
    """

    def __init__(
        self,
        inner_lr: float = 5e-5,
        inner_clip: float | None = 2.0,
        second_order: bool = False,
        meta_test_weight: float = 1.0,
    ) -> None:
        super().__init__(
            "printed",
            inner_lr=inner_lr,
            inner_clip=inner_clip,
            second_order=second_order,
            sample_weight=0,
            prototype_weight=0,
            meta_test_weight=meta_test_weight,
            held_out_share=1.0,
        )

    @property
    def defaults_in_use(self) -> dict[str, Any]:
        return {}
