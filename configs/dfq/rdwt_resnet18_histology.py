# DFQ's whitening loss on the network and budget of deepall_resnet18_histology.
# Its decoder has no counterpart in a classifier.
_base_ = ["../baselines/deepall_resnet18_histology.py"]

train_cfg = dict(
    methods=[dict(type="RDWT", modules=[f"backbone.timm_model.layer{n}" for n in (1, 2, 3)])]
)
