import json
import zipfile
from pathlib import Path

import pytest
import torch

from dfq_mm.cli.main import main
from tests.nnunet_plugin.tiny import build, write_cases


def every_byte(folder):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        yield path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())


def test_an_exported_model_names_no_patient_case_or_path(folders, tmp_path):
    _, names = write_cases(folders, sites="AB")
    labels = {"classes": ["background", "shell", "core"]}
    block = {
        "max_iters": 1,
        "sites": {name: name[0] for name in names},
        "patients": {name: f"MRN-77{number}" for number, name in enumerate(names)},
        "case_names": dict.fromkeys(names, "Doe Jane"),
        "origin": {"labels": labels},
    }
    trainer = build("ETTA", block)
    trainer.dataset_json["dataset"] = {"A_0": {"images": ["/ward/scans/doe.nii.gz"]}}
    trainer.plans_manager.plans["pretrain_info"] = {"checkpoint_path": "/ward/weights.pth"}
    trainer.run_training()
    assert any(b"MRN-77" in content for content in every_byte(folders.results))

    out = tmp_path / "out"
    assert main(["nnunet", "export", trainer.output_folder_base, "--out", str(out)]) == 0
    private = [b"MRN-77", b"Doe Jane", b'A_0"', b"/ward", str(tmp_path).encode()]
    assert [word for word in private for content in every_byte(out) if word in content] == []
    description = json.loads((out / "dataset.json").read_text())
    assert list(description["labels"].items()) == list(trainer.dataset_json["labels"].items())
    assert description["dfq_mm"]["origin"]["labels"] == labels
    assert torch.load(out / "fold_0/checkpoint_final.pth")["init_args"]["configuration"] == "tiny"


@pytest.mark.parametrize("fold", ["fold_0", "fold_all"])
def test_3d_slicer_and_stock_nnunet_both_find_an_exported_model(folders, tmp_path, capsys, fold):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    write_cases(folders, sites="AB")
    trainer = build("DeepAll", {"max_iters": 1})
    trainer.run_training()
    Path(trainer.output_folder).rename(Path(trainer.output_folder_base, fold))
    out = tmp_path / "out"
    assert main(["nnunet", "export", trainer.output_folder_base, "--out", str(out)]) == 0

    # What SlicerNNUnet does with its model path.
    given = Path(capsys.readouterr().out.rpartition("the model path is ")[2].strip())
    found = next(given.rglob("dataset.json")).parent
    assert found.name.split("__") == ["nnUNetTrainer", trainer.plans_manager.plans_name, "tiny"]
    assert found.parent.name == trainer.plans_manager.dataset_name
    for folder, used in ((found, 0), (out, fold.removeprefix("fold_"))):
        stock = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False)
        stock.initialize_from_trained_model_folder(str(folder), [used], "checkpoint_final.pth")
        torch.testing.assert_close(stock.list_of_parameters[0], trainer.network.state_dict())

    in_results = tmp_path / found.relative_to(out)
    assert main(["nnunet", "export", trainer.output_folder_base, "--out", str(in_results)]) == 0
    assert len(list(in_results.rglob("dataset.json"))) == (1 if fold == "fold_0" else 2)
