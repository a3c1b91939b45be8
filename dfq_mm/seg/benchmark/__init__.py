"""Training and prediction speed, beside stock mmsegmentation, in one run."""

from dfq_mm.seg.benchmark.contenders import Workload
from dfq_mm.seg.benchmark.run import run_benchmark

__all__ = ["Workload", "run_benchmark"]
