import functools
import http.server
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from dfq_mm.data.errors import InputError
from dfq_mm.engine import compat
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.training import train
from tests.runs import tiny_config


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture(scope="module")
def run(tiny_sites, tmp_path_factory):
    return train(tiny_config(tiny_sites("fundus"), tmp_path_factory.mktemp("run"), iterations=1))


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "downloads"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_log_history_and_numpy_values_load(tmp_path):
    torch.save(
        {"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(2)}, tmp_path / "a.pth"
    )
    loaded = CheckpointLoader.load_checkpoint(str(tmp_path / "a.pth"), "cpu")
    assert loaded["log"].statistics("mean") == loaded["best"] == 2


def test_code_is_refused_from_a_file_and_from_a_download(tmp_path, served):
    marker = tmp_path / "ran"
    torch.save({"state_dict": {}, "extra": Calls(os.mkdir, str(marker))}, tmp_path / "bad.pth")
    for source in (str(tmp_path / "bad.pth"), f"{served}/bad.pth"):
        with pytest.raises(InputError, match="mkdir"):
            CheckpointLoader.load_checkpoint(source, "cpu")
    assert not marker.exists()


def test_getattr_reaches_the_four_statistics_only(tmp_path):
    torch.save(Calls(getattr, HistoryBuffer, "__init__"), tmp_path / "bad.pth")
    with pytest.raises(InputError, match="getattr"):
        CheckpointLoader.load_checkpoint(str(tmp_path / "bad.pth"), "cpu")


def test_the_saved_config_is_never_executed(run, tiny_sites, tmp_path):
    marker, checkpoint = tmp_path / "ran", torch.load(run.work_dir / "iter_1.pth")
    code = f"\nimport os\nx = os.mkdir({str(marker)!r})\n"
    checkpoint["meta"].update(config=code, cfg=checkpoint["meta"]["cfg"] + code)
    torch.save(checkpoint, tmp_path / "iter_1.pth")
    assert load_trained(tmp_path / "iter_1.pth").labels.classes == ("background", "rim", "cup")
    train(tiny_config(tiny_sites("fundus"), tmp_path, iterations=2, resume=True))

    checkpoint["meta"]["cfg"] = f"model = dict(type='os.mkdir', path={str(marker)!r})"
    torch.save(checkpoint, tmp_path / "typed.pth")
    with pytest.raises(InputError, match=r"os\.mkdir"):
        load_trained(tmp_path / "typed.pth")
    assert not marker.exists()


@pytest.mark.parametrize("keep", [0, 7, 3000, -100])
def test_a_truncated_checkpoint_is_named(run, tmp_path, keep):
    (tmp_path / "cut.pth").write_bytes(run.checkpoint.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"cut\.pth"):
        load_trained(tmp_path / "cut.pth")


def test_a_newer_format_asks_for_an_upgrade(run, tmp_path):
    checkpoint = torch.load(run.checkpoint)
    checkpoint["meta"]["dataset_meta"]["dfq_mm"]["format_version"] += 1
    torch.save(checkpoint, tmp_path / "new.pth")
    with pytest.raises(InputError, match="newer"):
        load_trained(tmp_path / "new.pth")


def test_a_failed_download_names_the_remedy(served, tiny_sites, tmp_path):
    cfg = tiny_config(tiny_sites("fundus"), tmp_path / "run", pretrained=f"{served}/absent.pth")
    with pytest.raises(InputError, match=r"(?s)404.*--pretrained none"):
        train(cfg)
    assert not list((tmp_path / "run").glob("*.pth"))


def test_a_missing_operator_says_so_and_a_compiled_mmcv_is_left_alone(monkeypatch):
    import mmcv.ops

    if not hasattr(mmcv.ops.bbox.ext_module, "__file__"):
        with pytest.raises(InputError, match="bbox_overlaps"):
            mmcv.ops.bbox_overlaps(torch.ones(1, 4), torch.ones(1, 4))
    own = types.ModuleType("compiled")
    monkeypatch.setitem(sys.modules, "mmcv._ext", own)
    compat._stand_in_for_compiled_ops()
    assert sys.modules["mmcv._ext"] is own


def test_loading_survives_another_librarys_clean_up(run):
    torch.serialization.clear_safe_globals()
    assert load_trained(run.checkpoint).task == "segmentation"
