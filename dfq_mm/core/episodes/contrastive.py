"""Losses that draw points of one label together. A point labelled -1 takes no part."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.core.episodes.alignment import masked_mean
from dfq_mm.core.precision import at_least_fp32, without_autocast


def _pairs(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The positive pairs whose anchor has a negative too, and the negative pairs."""
    present = (labels >= 0) & (labels >= 0).unsqueeze(1)
    same = labels == labels.unsqueeze(1)
    negative = present & ~same
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    return present & same & ~itself & negative.any(1, keepdim=True), negative


def _products(points: Tensor) -> Tensor:
    with without_autocast(points):
        return points @ points.T


def semi_hard_triplet_loss(points: Tensor, labels: Tensor, margin: float) -> Tensor:
    """The mean over positive pairs of max(0, d(a, p) − d(a, n) + margin), in squared distances.

    n is the nearest negative that lies farther than p or, with none, the farthest (FaceNet).
    """
    positive, negative = _pairs(labels)
    products = _products(at_least_fp32(points))
    distances = products.diagonal() + products.diagonal().unsqueeze(1) - 2 * products
    rising, order = distances.detach().masked_fill(~negative, torch.inf).sort(1)
    farther = torch.searchsorted(rising, distances.detach(), right=True)
    farthest = (negative.sum(1, keepdim=True) - 1).clamp(min=0)
    to_negative = distances.gather(1, order.gather(1, torch.minimum(farther, farthest)))
    return masked_mean((distances - to_negative + margin).relu(), positive)


def nt_xent_loss(points: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The mean over positive pairs of the cross-entropy against all of the anchor's negatives."""
    positive, negative = _pairs(labels)
    logits = _products(F.normalize(at_least_fp32(points), dim=1, eps=1e-6)) / temperature
    against = logits.masked_fill(~negative, -1e9).logsumexp(1, keepdim=True)
    return masked_mean(F.softplus(against - logits), positive)
