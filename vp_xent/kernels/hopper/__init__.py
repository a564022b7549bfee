"""The Triton backend, with its products written for Hopper's warpgroups in Gluon.

Gluon is experimental, so on an untested Triton release `self_test` must pass first. The
interpreter cannot run these kernels.
"""

from vp_xent.kernels.hopper import back_product, exp_product, packed_product
from vp_xent.kernels.triton import TritonKernels


class HopperKernels(TritonKernels):
    add_packed = staticmethod(packed_product.add_packed)
    multiplies_back = staticmethod(back_product.multiplies_back)
    multiply_back = staticmethod(back_product.multiply_back)
    _product = staticmethod(exp_product.exp_product)
