"""What the engine needs to know about a host's models."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any, ClassVar

import torch
from mmengine.model import is_model_wrapper
from more_itertools import powerset
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.data.errors import InputError

PACKAGES = {"segmentation": "dfq_mm.seg", "classification": "dfq_mm.cls"}
SCOPES = {"segmentation": "mmseg", "classification": "mmpretrain"}
#: The entry of a checkpoint's meta that says whether it was trained in bf16.
BF16 = "bf16"


def unwrapped(model: Any) -> Any:
    """The model inside a distributed wrapper, or the model itself."""
    return model.module if is_model_wrapper(model) else model


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow a method of one object for a while."""
    attributes = vars(owner)
    previous = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        if previous is not None:
            attributes[name] = previous


class Task(ABC):
    """Adapts one host's models. ``dfq_mm.seg`` and ``dfq_mm.cls`` each define a subclass."""

    name: ClassVar[str]
    model_type: ClassVar[type]

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def of(model: Any) -> "Task":
        """The adapter for ``model``."""
        model = unwrapped(model)
        for kind in Task.__subclasses__():
            if isinstance(model, kind.model_type):
                return kind(model)  # type: ignore[abstract]
        raise InputError(
            f"{type(model).__name__} is neither an mmsegmentation EncoderDecoder nor an mmpretrain "
            "ImageClassifier, or custom_imports lacks 'dfq_mm.seg' or 'dfq_mm.cls'."
        )

    @staticmethod
    def load_host(name: str) -> None:
        """Import the package that serves a task."""
        importlib.import_module(PACKAGES[name])

    @property
    @abstractmethod
    def swaps_channels(self) -> bool:
        """Whether the data preprocessor turns the loaders' BGR into RGB."""

    @property
    def sigmoid(self) -> bool:
        """Whether each output of the classifier is a sigmoid of its own."""
        return False

    @abstractmethod
    def classifier(self) -> nn.Module:
        """The last layer, whose input is the embedding."""

    @abstractmethod
    def labels(self, samples: Sequence[Any]) -> Tensor:
        """The class indices of preprocessed data samples, stacked."""

    @abstractmethod
    def samples(self, labels: Tensor) -> list[Any]:
        """Data samples that hold ``labels``."""

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor:
        """The model's outputs for normalised inputs: ``[B, K]``, or ``[B, K, H, W]``."""

    @abstractmethod
    def losses_on(self, logits: Tensor, labels: Tensor) -> dict[str, Any]:
        """The head's terms for what its classifier gave."""

    @abstractmethod
    def averaging_flips(self, axes: Sequence[int]) -> Any:
        """A context in which predictions are averaged over the input's mirror images."""

    def total_loss(self, losses: dict[str, Any]) -> dict[str, Tensor]:
        """The model's terms, and their sum as ``"loss"``."""
        # mmpretrain 1.2 calls its own term "loss", which would hide the sum in the logged values.
        renamed = {"loss_task" if name == "loss" else name: v for name, v in losses.items()}
        return self.model.parse_losses(renamed)[1]

    def targets(self, labels: Tensor) -> Tensor:
        """``labels`` as ``dfq_mm.core.episodic_losses`` takes them."""
        return labels

    def labels_say_all(self, samples: Sequence[Any]) -> bool:
        """Whether ``samples`` could be rebuilt from their labels without a loss."""
        return True

    @contextmanager
    def fast_modules(self, *, fused_attention: bool) -> Iterator[None]:
        """A context in which the host's modules give the same results with less waiting."""
        yield

    def exporting(self) -> AbstractContextManager[None]:
        """A context in which ``logits`` gives the same results and reads no tensor's value."""
        return nullcontext()

    @property
    @abstractmethod
    def network_pass(self) -> tuple[object, str]:
        """The object and the name of its method in which a prediction spends its time."""

    def predicting_in(self, *, bf16: bool) -> AbstractContextManager[None]:
        """A context for predicting in ``bf16``, on a CPU that has it. Results stay fp32."""
        if not (bf16 and bf16_on_cpu(next(self.model.parameters()).device)):
            return nullcontext()
        halved = torch.autocast("cpu", torch.bfloat16)(getattr(*self.network_pass))
        return overriding(
            *self.network_pass, lambda *args: tree_map_only(Tensor, Tensor.float, halved(*args))
        )

    def blocks(self) -> list[nn.Module]:
        """The repeated blocks that are worth compiling."""
        suffixes = ("EncoderLayer", "Block", "Bottleneck")
        outermost: dict[str, nn.Module] = {}
        for name, module in self.model.named_modules():
            inside = any(name.startswith(f"{outer}.") for outer in outermost)
            if type(module).__name__.endswith(suffixes) and not inside:
                outermost[name] = module
        return list(outermost.values())

    def _statistics(self) -> tuple[Tensor | float, Tensor | float]:
        preprocessor = self.model.data_preprocessor
        if getattr(preprocessor, "_enable_normalize", False):
            return preprocessor.mean, preprocessor.std
        return 0.0, 1.0

    def normalize(self, images: Tensor) -> Tensor:
        """RGB images in 0..1, as the data preprocessor would have passed them to the network."""
        mean, std = self._statistics()
        return (self._reordered(images) * 255 - mean) / std

    def denormalize(self, inputs: Tensor) -> Tensor:
        """The inverse of ``normalize``."""
        mean, std = self._statistics()
        return self._reordered((inputs * std + mean) / 255)

    def _reordered(self, images: Tensor) -> Tensor:
        """Datasets reverse any channels, and the hosts swap them back only if there are three."""
        return images if self.swaps_channels and images.shape[1] == 3 else images.flip(1)


def mean_over_flips(function: Any, inputs: Tensor, axes: Sequence[int], spatial: bool) -> Tensor:
    """The mean of ``function`` over every combination of flips; ``spatial`` results flip back."""
    combinations = list(map(list, powerset(axes)))
    results = (function(inputs.flip(flip)).flip(flip if spatial else []) for flip in combinations)
    # Summed as they come, so that four views take no more memory than two.
    return reduce(torch.add, results) / len(combinations)
