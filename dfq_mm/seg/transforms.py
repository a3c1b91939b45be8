"""Our preprocessing as a step of the ``test_pipeline`` that ``inference_model`` runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from dfq_mm.data.errors import InputError
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.engine.datasets.multi_site import as_loaded, plain

_INSTEAD = "Call dfq_mm.Predictor.load(CHECKPOINT), which gives the masks that are scored."


@TRANSFORMS.register_module()
class PreparePicture(BaseTransform):
    """Gives the network a loaded picture as training did.

    Args:
        preprocessing: a config's ``data.preprocessing``.
        scale: (width, height), in place of its ``size``.
    """

    def __init__(
        self, preprocessing: Mapping[str, Any] | None = None, scale: Sequence[int] | None = None
    ) -> None:
        settings = plain(preprocessing or {}) | ({"size": tuple(scale[::-1])} if scale else {})
        if not settings:
            raise InputError(f"Give init_model the config.py in the run's folder. Or: {_INSTEAD}")
        self.preprocessing = steps = Preprocessing.from_dict(settings)
        if steps.tiled or steps.others or steps.slices > 1:
            raise InputError(f"inference_model takes no volumes, tiles or channels. {_INSTEAD}")

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        # The host's loader has cut the file's pixels to 8 bits.
        path, array = results.get("img_path"), results["img"]
        rgb = array[..., ::-1] if array.ndim == 3 else array
        scan = read_scan(path) if path else Scan(Path("the array"), rgb, is_volume=False)
        image = as_loaded(self.preprocessing.images(scan)[0])
        return results | {"img": image, "img_shape": image.shape[:2], "ori_shape": scan.shape}
