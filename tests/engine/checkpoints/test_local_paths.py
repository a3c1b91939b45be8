"""What a checkpoint's config says once its paths are gone."""

from dfq_mm.engine.checkpoints.local_paths import remove_local_paths
from dfq_mm.engine.checkpoints.saved_config import LOCAL_PATH, differences, saved_settings

CONFIG = """
load_from = 'earlier.pth'
custom_hooks = [{'type': 'Mine', 'files': ['/home/ann/notes.txt', 'val/dice']}]
model = dict(
    backbone=dict(model_name='/home/ann/vit', architecture=dict(model_type='vit')),
    neck=dict(init_cfg=dict(checkpoint='https://example.org/neck.pth'), table='/opt/table.npy'),
    decode_head=dict(init_cfg=dict(checkpoint='weights/head.pth')),
)
"""


def test_only_the_paths_that_the_network_needs_are_left(tmp_path):
    before = saved_settings(meta := {"cfg": CONFIG})
    remove_local_paths({"meta": meta}, tmp_path)
    after = saved_settings(meta)
    assert after["load_from"] == LOCAL_PATH
    assert after["custom_hooks"][0]["files"] == [LOCAL_PATH, "val/dice"]
    assert after["model"]["backbone"]["model_name"] == LOCAL_PATH
    assert after["model"]["decode_head"]["init_cfg"]["checkpoint"] == LOCAL_PATH
    assert after["model"]["neck"] == before["model"]["neck"]
    assert differences(after["model"], before["model"], (), "model") == []
