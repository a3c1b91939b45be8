import functools
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run two at a time, and so do their subprocesses.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# nnU-Net takes every core all the same, and its idle threads would spin on the other test's.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The same precision on every CPU. Tests of bf16 ask for it.
os.environ["DFQ_MM_BF16"] = "0"
# Tests compare bit for bit, which a GPU's kernels do not allow. `make gpu-check` tests a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# No test may need a download, or weights that this machine happens to have.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(Path(__file__).with_name("no_models")))
# Each worker of the compiler would import torch anew.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

QUICK = ("tests/core/", "tests/data/", "tests/inference/", "tests/metrics/")


def pytest_collection_modifyitems(items):
    """The quick files go last, so that both workers end together."""
    items.sort(key=lambda item: item.nodeid.startswith(QUICK))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DFQ_MM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _no_earlier_runner():
    """mmengine keeps the last runner's scope and messages, which would tie a file to its place."""
    if mmengine := sys.modules.get("mmengine"):
        for manager in (mmengine.DefaultScope, mmengine.MessageHub):
            manager._instance_dict.clear()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images that DFQ_MM_REAL_DATA names."""
    if not os.environ.get("DFQ_MM_REAL_DATA"):
        pytest.skip("DFQ_MM_REAL_DATA is not set")
    return Path(os.environ["DFQ_MM_REAL_DATA"])


@pytest.fixture(scope="session")
def tiny_sites(tmp_path_factory):
    """Gives a read-only synthetic data set of a kind, made once."""
    from dfq_mm.data.synthetic import make_sites

    @functools.cache
    def make(kind):
        cases = {"fundus": 8, "ct": 3, "histology": 12}[kind]
        return make_sites(kind, tmp_path_factory.mktemp(kind), cases_per_site=cases, size=48)

    return make
