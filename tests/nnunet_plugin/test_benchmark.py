import json

from dfq_mm.cli.main import main
from tests.nnunet_plugin.tiny import DATASET, build, write_cases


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
