"""One of two gloo ranks: ``python ddp_rank.py RANK FOLDER``.

nnU-Net's DDP insists on CUDA, so the device and the wrapper's ``device_ids`` are overridden.
"""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
from tiny import build, flat
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

BLOCK = {"whitening": {"weight": 0.01}, "episodes": {"meta_test_weight": 1}}
LISTS = (["MixStyle", "ETTA", "RDWT"], [{"type": "ETTA", "form": "authors"}, "RDWT"])


def train(name, methods=None, deep_supervision=True):
    trainer = build(name, {**BLOCK, "methods": methods}, batch_size=2)
    trainer.enable_deep_supervision = deep_supervision
    trainer.device, trainer.grad_scaler = torch.device("cpu"), None
    with mock.patch.object(stock, "DDP", lambda network, **_: DistributedDataParallel(network)):
        trainer.initialize()
    start = flat([*trainer.network.parameters(), *trainer.methods.parameters()])
    batches = trainer.get_dataloaders()[0]
    steps = [trainer.train_step(next(batches)) for _ in range(3)]
    trainer.on_train_epoch_end(steps)
    return {
        "start": start,
        "end": flat([*trainer.network.parameters(), *trainer.methods.parameters()]),
        "own": [step["rdwt"] for step in steps],
        "logged": trainer.logger.get_value("loss_rdwt", 0),
    }


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    distributed.init_process_group(
        "gloo", (folder / "group").as_uri(), timedelta(seconds=300), world_size=2, rank=rank
    )
    lists = [train("DG", methods) for methods in LISTS]
    lists += [train(name, deep_supervision=False) for name in ("RDWT", "ETTA_RDWT")]
    torch.save([train("RDWT"), train("ETTA_RDWT"), *lists], folder / f"{rank}.pth")
    distributed.destroy_process_group()
