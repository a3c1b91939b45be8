"""A stand-in for a CUDA graph that runs on the CPU.

Like a graph, it keeps the operations of one call with their Python numbers frozen, and replays them
on the same memory without running any of the Python in between.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            self.operations.append((func, args, kwargs or {}, result))
        return result


class ReplayRecorder:
    """Unlike a graph it runs what it records, which the step has to undo."""

    warming_up = nullcontext

    def record(self, function):
        with Tape() as tape:
            outputs = function()

        def replay():
            fresh = {}

            def current(tree):
                return tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), tree)

            # Kernels that return a workspace for their backward do so only in grad mode.
            with torch._C._AutoDispatchBelowAutograd():
                for func, args, kwargs, result in tape.operations:
                    replayed = func(*current(args), **current(kwargs))
                    for old, new in zip(tree_leaves(result), tree_leaves(replayed), strict=True):
                        fresh[id(old)] = new
            return current(outputs)

        return replay
