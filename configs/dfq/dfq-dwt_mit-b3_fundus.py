# The unrelaxed whitening loss of Eq. 4 in place of RDWT.
_base_ = ["./dfq_mit-b3_fundus.py"]

model = dict(decode_head=dict(rdwt_kind="dwt"))
