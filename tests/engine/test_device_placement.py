"""Forward passes on a fake CUDA device, which refuses a tensor that was left on the host.

Every shipped head and method is found by its base class. A backward pass would need a real device,
so an inner gradient is a tensor of the right shape here. Each step runs in fp32 and under CUDA's
autocast, which has other rules than the CPU's.
"""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from mmpretrain.registry import MODELS as CLS_MODELS
from mmseg.registry import MODELS as SEG_MODELS
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import dfq_mm.core.methods  # noqa: F401
from dfq_mm.cls.models import LinearClsHead
from dfq_mm.core import Batch, Method
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop import fast, steps
from dfq_mm.engine.loop.net import ModelNet
from dfq_mm.engine.loop.sync_probe import SyncProbe
from dfq_mm.engine.run.training import build_runner
from dfq_mm.seg.fusion_head import BaseDecodeHead
from tests.engine.backbones.tiny_models import publish
from tests.runs import tiny_config

CUDA = torch.device("cuda", 0)
AUGMENTATIONS = "train_cfg.augmentations=[Flip,EnlargeAndCrop,BigAug,AmplitudeMix,GIN,BiasField]"


def shipped(base, package=""):
    found = {kind for child in base.__subclasses__() for kind in (child, *shipped(child))}
    return sorted((kind for kind in found if kind.__module__.startswith(package)), key=str)


def registered(base, registry):
    return [kind.__name__ for kind in shipped(base, "dfq_mm.") if kind.__name__ in registry]


KINDS = {k.__name__: k for k in shipped(Method, "dfq_mm.") if not k.__name__.startswith("_")}
SEG_HEADS = registered(BaseDecodeHead, SEG_MODELS)
HEADS = [
    *(("segmentation", name) for name in SEG_HEADS),
    *(("classification", name) for name in registered(LinearClsHead.__base__, CLS_MODELS)),
]
METHODS = [
    *((task, name, {}) for name, kind in KINDS.items() for task in kind.tasks),
    *(("segmentation", "ETTA", {"form": form}) for form in ("printed", "authors")),
]
SMALL = dict(type="ResNet", depth=18, stem_channels=4, base_channels=4, num_stages=2)
SMALL |= dict(strides=(1, 2), dilations=(1, 1))


class StrictIndexing(TorchDispatchMode):
    """Unlike real tensors, a fake one on the host takes indices that lie on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        indexes_host = func is torch.ops.aten.index.Tensor and args[0].device != CUDA
        if indexes_host and any(index is not None and index.device == CUDA for index in args[1]):
            raise RuntimeError("indices should be on the same device as the indexed tensor")
        return func(*args, **(kwargs or {}))


def zero_gradients(_outputs, inputs, *_, **__):
    return tuple(map(torch.zeros_like, [inputs] if torch.is_tensor(inputs) else inputs))


def convert(module, function, recurse=True):
    """What ``Module.to`` does, with new parameters, since fake data cannot enter the old ones."""
    for part in module.modules():
        for name, tensor in [*part._parameters.items(), *part._buffers.items()]:
            if tensor is not None and (moved := function(tensor)) is not tensor:
                trained = name in part._parameters
                setattr(part, name, Parameter(moved, tensor.requires_grad) if trained else moved)
    return module


@pytest.fixture(autouse=True)
def _what_fake_tensors_lack(monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", zero_gradients)
    monkeypatch.setattr(torch.nn.Module, "_apply", convert)
    for sampler in ("_sample_dirichlet", "_standard_gamma"):
        monkeypatch.setattr(torch, sampler, torch.rand_like)
    # Or autocast would switch itself off.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)


@pytest.fixture
def config(tiny_sites, tmp_path):
    def make(task, *options):
        if task == "segmentation":
            return tiny_config(tiny_sites("fundus"), tmp_path, *options)
        small = ("data.preprocessing.size=32", "train_dataloader.batch_size=12", *options)
        name = "deepall_resnet18_histology"
        cfg = tiny_config(tiny_sites("histology"), tmp_path, *small, name=name, target_site="Site4")
        cfg.model.backbone = dict(SMALL, out_indices=[1])
        cfg.model.head.in_channels = 8
        return cfg

    return make


def devices(cfg, predicts=False, warm_up=0):
    """Where the results of a step's forward passes lie, as the real loop makes them."""
    runner = build_runner(cfg)
    loop = runner.train_loop
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    loop.task, loop._added = Task.of(runner.model), set()
    real = next(loop.new_feed(0))
    sped_up = fast.sped_up(loop.task, runner.optim_wrapper, loop.fast)
    with sped_up, FakeTensorMode(allow_non_fake_inputs=True):
        runner.model.to(CUDA).train()
        batch = Batch(*(tensor.to(CUDA) for tensor in (real.inputs, real.labels, real.sites)))
        # The hosts' preprocessors read values, and are not part of a step.
        with mock.patch.multiple(ModelNet, _preprocessed=lambda *_: batch[:1], _is_grey=False):
            loop._attach_methods()
        results = []
        for bf16 in (False, True):
            with steps._autocast(batch, bf16):
                assert (batch.inputs @ batch.inputs.mT).dtype == (torch.float32, torch.bfloat16)[
                    bf16
                ]
                for _ in range(warm_up):
                    loop.objective(batch)
                with StrictIndexing(), SyncProbe(CUDA) as probe:
                    results += loop.objective(batch).values()
            # Only here can it see copies from the host, which would prevent capture.
            assert probe.obstacle is None
        if predicts:
            runner.model.eval()
            results.append(loop.task.logits(batch.inputs))
    return {result.device for result in results}


@pytest.mark.parametrize(("task", "head"), HEADS)
def test_heads(config, task, head):
    cfg = config(task, *([AUGMENTATIONS] if head == "DFQHead" else []))
    cfg.model["decode_head" if task == "segmentation" else "head"].type = head
    # A head may need the method of its name, and the other way round.
    cfg.train_cfg.methods = list(KINDS.keys() & {head.removesuffix("Head")})
    assert devices(cfg, predicts=True) == {CUDA}


@pytest.mark.parametrize(("task", "method", "settings"), METHODS)
def test_methods(config, task, method, settings):
    cfg = config(task, "train_cfg.augmentations=None")
    if task == "segmentation":
        head = f"{method}Head" if f"{method}Head" in SEG_HEADS else "FusionHead"
        cfg.model.backbone = dict(SMALL, out_indices=[0, 1])
        cfg.model.decode_head.update(type=head, in_channels=[4, 8])
    cfg.train_cfg.methods = [dict(type=method, **settings)]
    assert devices(cfg) == {CUDA}


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_class_weights_are_sent_to_the_device_once(config, task, monkeypatch):
    cfg = config(task, "train_cfg.augmentations=None", "train_cfg.methods=[]")
    if task == "classification":
        cfg.model.head.loss = dict(type="CrossEntropyLoss", class_weight=[0.6, 3.0])
    else:
        loss = dict(type="CrossEntropyLoss", class_weight=[0.5, 1.0, 3.0])
        cfg.model.backbone = dict(SMALL, out_indices=[0, 1])
        head = dict(type="FusionHead", in_channels=[4, 8], regions=None, loss_decode=loss)
        cfg.model.decode_head.update(head)
    assert devices(cfg, warm_up=1) == {CUDA}
    monkeypatch.setattr(fast, "class_weights_on_device", nullcontext)
    with pytest.raises(AssertionError, match="the device"):
        devices(cfg, warm_up=1)


@pytest.mark.parametrize("kind", ["timm vit", "timm swin", "hf registers"])
def test_pretrained_encoders(config, kind, tmp_path):
    publish(kind, tmp_path / "model")
    cfg = config("segmentation", "train_cfg.augmentations=None")
    cfg.model.backbone = dict(type="PretrainedEncoder", model_name=str(tmp_path / "model"))
    pyramid = dict(stem_channels=[4], channels=[8, 20, 32])
    cfg.model.backbone.update(out_indices=[0, 1, 2], frozen_stages=1, pyramid=pyramid)
    assert devices(cfg, predicts=True) == {CUDA}


def test_the_search_finds_subclasses_of_subclasses():
    assert {"DFQHead", "BottleneckClsHead"} <= {head for _, head in HEADS}
    assert {"MLDG", "SWAD"} <= {method for _, method, _ in METHODS}


class ForgetsTheDevice(Method):
    def losses(self, net, batch):
        return {"weighted": (batch.sites * torch.ones(len(batch.sites))).sum()}


class KeepsAPlainTensor(Method):
    def attach(self, net):
        self.weights = torch.ones(net.sites)

    def losses(self, net, batch):
        return {"weighted": self.weights[batch.sites].sum()}


@pytest.mark.parametrize("method", [ForgetsTheDevice, KeepsAPlainTensor])
def test_a_tensor_left_on_the_host_is_noticed(config, method):
    cfg = config("classification")
    cfg.train_cfg.methods = [method.__name__]
    with pytest.raises(RuntimeError, match="same device"):
        devices(cfg)
