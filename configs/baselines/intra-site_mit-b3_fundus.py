# Trained and scored within the target site: a reference, and no unseen score.
_base_ = ["../dfq/dfq_mit-b3_fundus.py"]

model = dict(decode_head=dict(type="FusionHead"))
data = dict(intra_site=True)
