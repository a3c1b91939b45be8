"""A script with no ``__main__`` guard can use the functions repeatedly, and is left as it was."""

from tests.released import fixtures
from tests.runs import QUIET, TINY_MIT, python

SCRIPT = f"""
import logging, multiprocessing, os, random, signal, sys, warnings
from pathlib import Path
import cv2, matplotlib, numpy as np, torch
import dfq_mm

with open("started", "a") as file:
    file.write("once")
multiprocessing.set_start_method("spawn")
matplotlib.use("svg")
cv2.setNumThreads(3)

def state():
    return dict(
        folder=os.getcwd(),
        logging=(logging.root.level, [*logging.root.handlers], logging.Handler.handleError),
        signals=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        streams=(sys.stdout, sys.stderr, sys.excepthook, warnings.showwarning),
        filters=[*warnings.filters],
        plots=dict(matplotlib.rcParams),
        start_method=multiprocessing.get_start_method(),
        threads=(torch.get_num_threads(), cv2.getNumThreads()),
        torch=(torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        numpy=np.random.get_state()[1].tolist(),
    )

# Importing SciPy adds its own warning filters.
dfq_mm.train, dfq_mm.score
data, before = Path(sys.argv[1]), state()
generators = random.getstate(), torch.get_rng_state().tolist()
options = dict(config="dfq_mit-b0_fundus-128", pretrained="none", max_iters=np.int64(2))
runs = [
    dfq_mm.train(data, target_site=site, cfg_options={(*QUIET, *TINY_MIT)}, **options)
    for site in ("Domain1", "Domain2")
]
assert generators == (random.getstate(), torch.get_rng_state().tolist())
assert [[*run.summary["sites"]] for run in runs] == [["Domain1"], ["Domain2"]]
assert repr(runs[0]).startswith("<FinishedRun: Dice ")

images = data / "Domain1/test/ROIs/image"
assert len(dfq_mm.predict(runs[0].checkpoint, images.iterdir(), out="masks").done) == 2
dice = dfq_mm.score("masks", data, site="Domain1").summary["mean"]["dice"]
assert abs(dice - runs[0].summary["mean"]["dice"]) < 1e-3

Path("broken.png").write_text("not a picture")
try:
    dfq_mm.predict(runs[1].checkpoint, [images, "broken.png"], out="others")
except dfq_mm.InputError as error:
    assert "broken.png" in str(error)
    print("written:", sum(row.mask.exists() for row in error.predictions.done))
assert dfq_mm.predict(sys.argv[2], images, out="nnunet_masks", review=False).done
print("changed:", [name for name, value in state().items() if value != before[name]])
"""


def test_training_twice_and_predicting(tiny_sites, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    nnunet = fixtures.unpack(tmp_path) / "finished/nnunet"
    done = python("script.py", tiny_sites("fundus"), nnunet, cwd=tmp_path)
    assert done.stdout.splitlines()[-2:] == ["written: 2", "changed: []"]
    assert (tmp_path / "started").read_text() == "once"
    # The stored nnU-Net model is older than the record that flags need.
    (warning,) = (line for line in done.stderr.splitlines() if "warning:" in line.lower())
    assert "no record of its training data" in warning
