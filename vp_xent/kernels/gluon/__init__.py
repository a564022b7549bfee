"""The Triton backend, with its products written for Hopper's warpgroups in Gluon.

Gluon is experimental, so on an untested Triton release `self_test` must pass first. The
interpreter cannot run these kernels.
"""

from vp_xent.kernels.gluon import dgrad, forward_gemm, wgrad
from vp_xent.kernels.triton import TritonBackend


class GluonBackend(TritonBackend):
    wgrad_block_scaled = staticmethod(wgrad.wgrad_block_scaled)
    has_fused_dgrad = staticmethod(dgrad.has_fused_dgrad)
    fused_dgrad = staticmethod(dgrad.fused_dgrad)
    _product = staticmethod(forward_gemm.exp_product)
