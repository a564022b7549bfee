"""The block operations as Triton kernels, each beside its launcher. `interface` defines them.

No kernel is specialised on a number of tokens, so a new batch never compiles anything.
"""

from vp_xent.kernels.triton import columns, exp_product, mending, rows, sorting, sums


class TritonKernels:
    reads_count = True

    sort = staticmethod(sorting.sort)
    gather = staticmethod(rows.gather)
    begin = staticmethod(sums.begin)
    exponentiate = staticmethod(exp_product.exponentiate)
    merge = staticmethod(sums.merge)
    conclude = staticmethod(sums.conclude)
    recompute = staticmethod(exp_product.recompute)
    mend = staticmethod(mending.mend)
    add_columns = staticmethod(columns.add_columns)
    scale = staticmethod(rows.scale)
