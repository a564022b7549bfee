"""The Triton backend with its three GEMMs written in Gluon, for Hopper's warpgroups.

Gluon is experimental, so on an untested Triton release `self_test` must pass first. The
interpreter cannot run these kernels.
"""

from functools import partial

from vp_xent.kernels.gluon import dgrad, wgrad
from vp_xent.kernels.gluon.forward_gemm import launch_gemm
from vp_xent.kernels.triton import TritonBackend, gemm


class GluonBackend(TritonBackend):
    name = "gluon"

    forward_gemm = staticmethod(partial(gemm.forward_gemm, launcher=launch_gemm))
    recompute_dlogits = staticmethod(partial(gemm.recompute_dlogits, launcher=launch_gemm))
    dgrad = staticmethod(dgrad.dgrad)
    wgrad_block_scaled = staticmethod(wgrad.wgrad_block_scaled)
