"""Fitting a config's labels and loss to a head that gives several labels a case."""

from mmengine import Config

from dfq_mm.data.errors import InputError
from dfq_mm.engine.datasets.data_block import data_settings, set_data
from dfq_mm.engine.host.type_names import type_name

_HEADS = ("MultiLabelClsHead", "MultiLabelLinearClsHead", "CSRAClsHead")
_SKIP_UNKNOWN = ("FindingLoss", "KnownFindingsLoss")
_STOCK_LOSS = {"type": "CrossEntropyLoss", "use_sigmoid": True}
#: The remedy for a head that picks one class.
USE_A_MULTI_LABEL_HEAD = (
    "Use head=dict(type='MultiLabelLinearClsHead', in_channels=..., num_classes=...), as "
    "configs/templates/own-data_findings.py does, or `dfq-mm train auto`."
)


def suit_findings(cfg: Config) -> None:
    """Under one of mmpretrain's multi-label heads, or ``multi_label=True``, classes are findings.

    The head's loss is then wrapped, so that it leaves out those that are unknown.
    """
    head = (cfg.get("model") or {}).get("head")
    labels = (data_settings(cfg) or {}).get("labels")
    if not (isinstance(head, dict) and isinstance(labels, dict)):
        return
    if not (labels.get("multi_label") or type_name(head) in _HEADS):
        return
    set_data(cfg, {"labels": labels | {"multi_label": True}})
    loss = head.get("loss", _STOCK_LOSS)
    if type_name(loss) == "CrossEntropyLoss" and not loss.get("use_sigmoid"):
        raise InputError(
            "the head's CrossEntropyLoss picks one class a case, and findings need a sigmoid each. "
            f"Give it use_sigmoid=True, or use FindingLoss. {USE_A_MULTI_LABEL_HEAD}"
        )
    if type_name(loss) not in _SKIP_UNKNOWN:
        head["loss"] = {"type": "KnownFindingsLoss", "loss": dict(loss)}
