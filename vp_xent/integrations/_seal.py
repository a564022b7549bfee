"""Whether a head would still give the logits of a forward that has returned."""

from torch import Tensor, nn


class Seal:
    """It breaks when a parameter changes, and when backward begins.

    Some optimizers write to a parameter without raising its version, but none does so before then.
    """

    def __init__(self, head: nn.Module) -> None:
        self._head, self._broken = head, False
        self._state = self._state_now()

    def watch(self, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(self._break)

    def is_whole(self) -> bool:
        return not self._broken and self._state == self._state_now()

    def _break(self, _: Tensor) -> None:
        self._broken = True

    def _state_now(self) -> list[tuple[int, ...]]:
        return [(id(each), each.data_ptr(), each._version) for each in self._head.parameters()]
