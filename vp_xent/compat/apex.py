"""This module replaces `apex.contrib.xentropy`."""

from torch import Tensor

from vp_xent import cross_entropy

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss:
    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """Return float32 losses, [N], for `logits`, [N, V]. A row labelled `padding_idx` gets 0.

        `half_to_float` changes nothing: what is saved for backward is always float32.
        """
        return cross_entropy(
            logits, labels, reduction="none", ignore_index=padding_idx, label_smoothing=smoothing
        )
