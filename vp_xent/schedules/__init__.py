"""The order in which a step runs the block operations, written once for every backend.

`chunk` takes one chunk of tokens forward or backward. `kept` and `streamed` are the two ways to
arrange those calls, and `operators` presents either to autograd and to torch.compile.
"""

from vp_xent.schedules.operators import loss

__all__ = ["loss"]
