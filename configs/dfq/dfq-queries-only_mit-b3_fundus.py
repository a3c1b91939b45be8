# Table 4, second row: feature queries, with no standardisation and no whitening loss.
_base_ = ["./dfq_mit-b3_fundus.py"]

model = dict(decode_head=dict(decoupled_stages=[]))
