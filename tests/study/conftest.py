import json
import sys
from pathlib import Path

import pytest

from dfq_mm.data.synthetic import make_sites
from dfq_mm.study import methods, runner

STAND_IN = (sys.executable, "-S", str(Path(__file__).with_name("stand_in.py")))


class Bench:
    """A tiny data set, a study's folder, and control over the stand-in's jobs."""

    def __init__(self, root):
        self.data = make_sites("fundus", root / "data", cases_per_site=2, size=16)
        self.out = root / "my study"
        self.orders = root / "orders"
        self.orders.mkdir()

    def arguments(self, *more, sites=("Domain1",)):
        where = ["--data-root", str(self.data), "--out", str(self.out), "--target-sites", *sites]
        method = ["--variant", "a", "nnunet:nnUNetTrainerETTA:2d"]
        return ["study", *where, *method, "--no-model-figures", *more]

    def command(self, *more, **options):
        """The same as a process of its own."""
        script = (
            "import sys; from dfq_mm.study import methods; from dfq_mm.cli.main import main;"
            f"methods.PROGRAM = {STAND_IN!r}; sys.exit(main())"
        )
        return [sys.executable, "-c", script, *self.arguments(*more, **options)]

    def started(self):
        log = self.orders / "started.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(methods, "PROGRAM", STAND_IN)
    monkeypatch.setattr(runner, "_POLL_SECONDS", 0.05)
    monkeypatch.setenv("STAND_IN_ORDERS", str(bench.orders))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield bench
    for order in bench.orders.glob("pause-*"):
        order.unlink()
