"""Averaging across the processes of a distributed run what DDP does not know of."""

from torch import Tensor, distributed


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def average_over_ranks(tensor: Tensor) -> Tensor:
    """Replace ``tensor`` by its mean over the ranks, in place. Every rank has to call this."""
    if is_distributed():
        distributed.all_reduce(tensor)
        tensor /= distributed.get_world_size()
    return tensor
