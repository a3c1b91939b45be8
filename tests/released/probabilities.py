"""What release 9927954 predicts with the stored models that the archives hold no prediction of.
With this folder copied into that release's checkout, this writes probabilities.npz there:

python -m tests.released.probabilities
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.released import fixtures, fixtures_9927954

RECORDED = Path(__file__).resolve().with_name("probabilities.npz")
_FUNDUS = ["fundus/Domain4/test/ROIs/image/synthetic_4_003.png"]
#: By release and model, the files of a scan.
SCANS = {
    ("0.1.0", "finished/nnunet"): _FUNDUS,
    ("0.1.0", "half/dfq/iter_2.pth"): _FUNDUS,
    ("0.1.0", "half/etta-prostate/iter_2.pth"): ["ct/Site4/images/synthetic_4_000.nii.gz"],
    ("9927954", "finished/nnunet"): [
        f"finished/nnunet/nnUNet_raw/Dataset001_Run/imagesTs/C_caseC0_000{n}.nii.gz"
        for n in range(3)
    ],
    ("9927954", "half/etta-rdwt/iter_2.pth"): ["sagittal/C/images/scanC0.nii.gz"],
    ("9927954", "half/rdwt-weight/iter_2.pth"): ["tiles/C/stroma/Cstroma0.png"],
}


def predicted(folder, release, model):
    """Every seventh probability, and then the confidence."""
    from dfq_mm import Predictor
    from dfq_mm.data.scans import read_scan

    image, *channels = (Path(folder, name) for name in SCANS[release, model])
    result = Predictor.load(Path(folder, model), device="cpu")(read_scan(image, channels))
    return np.float32([*result.probabilities.ravel()[::7], result.confidence])


if __name__ == "__main__":
    recorded = {}
    for release, model in SCANS:
        with TemporaryDirectory() as folder:
            (fixtures if release == "0.1.0" else fixtures_9927954).unpack(Path(folder))
            recorded[f"{release}:{model}"] = predicted(folder, release, model)
    np.savez_compressed(RECORDED, **recorded)
