"""Running a documented command as written, plus options that make it take seconds.

Commands run in this process, since each new one would spend longer importing than working.
"""

import contextlib
import io
import itertools
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from dfq_mm.cli.main import main
from tests.processes import nnunet_here, run_here
from tests.runs import QUIET, ROOT, TINY_MIT

SMALL = ("data.preprocessing.size=64", "train_dataloader.batch_size=6")
ONE_STEP = ("--max-iters", "1", "--pretrained", "none")
NNUNET_STEPS = ("--set", "num_epochs=1", "iterations_per_epoch=2")
ON_CPU = ("-device", "cpu")
NNUNET = {
    "nnUNetv2_plan_and_preprocess": ("-c", "3d_fullres", "-npfp", "1", "-np", "1"),
    "nnUNetv2_train": ON_CPU,
    "nnUNetv2_predict": (*ON_CPU, "--disable_tta", "-npp", "0", "-nps", "0"),
    "nnUNetv2_predict_from_modelfolder": (*ON_CPU, "--disable_tta", "-npp", "1", "-nps", "1"),
}
#: A study of more variants is only planned. Each method trains in its own tests.
MOST_TRAINED = 2
OUTPUTS = ("--out", "--work-dir", "--sheet", "-o")


def _shrunk(words):
    networks = re.findall(r"_(mit-b\d|unet|alexnet|resnet\d+|dinov2)", " ".join(words))
    only_mit = networks and all(name.startswith("mit") for name in networks)
    return ["--cfg-options", *QUIET, *(TINY_MIT if only_mit else SMALL)]


def _options(words):
    """What is added to the words that follow `dfq-mm`."""
    match words:
        case ["train", *_]:
            return [*ONE_STEP, *_shrunk(words)]
        case ["finetune", *_]:
            return ["--max-iters", "1"]
        case ["plan", *_]:
            return ["--pretrained", "none"]
        case ["test", *_]:
            return _shrunk(words)
        case ["study", *_]:
            root = Path(words[words.index("--data-root") + 1])
            site = min(path.name for path in root.iterdir() if path.is_dir())
            sites = [] if "--target-sites" in words else ["--target-sites", site]
            if "--nnunet-options" in words:
                return [*sites, "--max-iters", "1", "--dry-run"]
            if words.count("--variant") > MOST_TRAINED:
                return ["--dry-run", "--pretrained", "none"]
            return [*sites, "--seeds", "0", "--no-model-figures", *ONE_STEP, *_shrunk(words)]
        case ["nnunet", "prepare", *_]:
            return ["--folds", "1", *NNUNET_STEPS]
        case ["nnunet", "run", *_]:
            return ["--max-iters", "2"]
    return []


def _launch(words, variables):
    """A launcher, with one process. The stand-in for srun runs its command here."""
    if words[0].endswith("dist_train.sh"):
        words[2] = "1"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    settings = {**variables, "GPUS": "1", "PYTHON": sys.executable, "PORT": str(port)}
    command = [*words, *_options(["train", *words[1:]])]
    return subprocess.call(command, env={**os.environ, **settings}, timeout=300)


def _status(words, variables):
    match words:
        case ["dfq-mm", *rest]:
            return main([*rest, *_options(rest)])
        case ["python", "-c", code]:
            exec(code, {})
            return 0
        case ["python", script, *rest]:
            arguments = [script, *rest, *_options([Path(script).stem, *rest])]
            return run_here(arguments, lambda: runpy.run_path(script, run_name="__main__"))
        case [program, *_] if program in NNUNET:
            nnunet_here(*words, *NNUNET[program])
            return 0
        case [program, *_] if (ROOT / program).suffix == ".sh":
            return _launch(words, variables)
    raise AssertionError(f"there is no short form of: {shlex.join(words)}")


def _printed(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert _status(shlex.split(command), {}) == 0
    return output.getvalue().strip()


def run(line, monkeypatch):
    """Run one line in the current folder. It must succeed, and write the output that it names."""
    line = re.sub(r"\$\((.*?)\)", lambda match: _printed(match[1]), line)
    words = [os.path.expandvars(word) for word in shlex.split(line, comments=True)]
    if words[0] == "export":
        for assignment in words[1:]:
            name, value = assignment.split("=", 1)
            monkeypatch.setenv(name, value)
            if name == "PYTHONPATH":
                monkeypatch.syspath_prepend(value)
        return
    variables = {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=", 1)])
    assert _status(words, variables) == 0, line
    planned = "--dry-run" in (*words, *_options(words[1:]))
    for option, value in itertools.pairwise(words):
        if option in OUTPUTS and not planned:
            assert Path(value).is_file() or any(Path(value).iterdir()), line
