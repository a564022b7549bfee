"""The Triton backend, with its products written for Hopper's warpgroups in Gluon.

Gluon is experimental, so on an untested Triton release `self_test` must pass first. The
interpreter cannot run these kernels.
"""

from vp_xent.kernels.hopper import back_product, exp_product, packed_product
from vp_xent.kernels.triton import TritonBackend


class GluonBackend(TritonBackend):
    wgrad_block_scaled = staticmethod(packed_product.wgrad_block_scaled)
    has_fused_dgrad = staticmethod(back_product.has_fused_dgrad)
    fused_dgrad = staticmethod(back_product.fused_dgrad)
    _product = staticmethod(exp_product.exp_product)
