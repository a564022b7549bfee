"""The order in which a step runs the block operations, written once for every backend.

`chunk` takes one chunk of tokens forward or backward. `kept` and `streamed` are the two ways to
arrange those calls, and `autograd` presents either to PyTorch. None of them knows an option:
`objectives` turns a chunk's `scores` into results, and an upstream gradient into a `StatGrads`, from
which `directions` tells the kernels what E is to become.

`logit_loss` and `softmax` work on logits that already exist, and need no plan.
"""

from vp_xent.schedules import logit_loss, softmax
from vp_xent.schedules.autograd import run

__all__ = ["logit_loss", "run", "softmax"]
