# All source sites pooled, with linear fusion in place of feature queries and no whitening.
_base_ = ["../dfq/dfq_mit-b3_fundus.py"]

model = dict(decode_head=dict(type="FusionHead"))
