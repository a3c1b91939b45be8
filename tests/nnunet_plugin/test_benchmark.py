import json

import torch

from dfq_mm.cli.main import main
from nnunet_plugin.benchmark import peak_bytes
from tests.nnunet_plugin.tiny import DATASET, build, started, write_cases


def test_the_peak_counts_a_known_allocation_and_the_weights(folders):
    write_cases(folders)
    trainer = started("")
    trainer.train_step = lambda batch: [torch.zeros(2**18).shape for _ in range(3)]
    weights = sum(parameter.nbytes for parameter in trainer.network.parameters())
    assert peak_bytes(trainer, {}) == 2**20 + weights


def test_the_command_compares_the_trainers_and_leaves_no_results(folders, capsys):
    write_cases(folders)
    trainer = build("DeepAll")
    for name, content in (
        ("nnUNetPlans", trainer.plans_manager.plans),
        ("dataset", trainer.dataset_json),
    ):
        (folders.preprocessed / DATASET / f"{name}.json").write_text(json.dumps(content))
    before = set(folders.results.rglob("*"))
    command = ["nnunet", "benchmark", "--dataset-id", "7", "--steps", "1", "--device", "cpu"]
    assert main([*command, "--configuration", "2d"]) == 2
    assert "Choose from tiny" in capsys.readouterr().err
    assert main([*command, "--configuration", "tiny"]) == 0
    assert "nnUNetTrainerETTA_RDWT" in capsys.readouterr().out
    assert set(folders.results.rglob("*")) == before
