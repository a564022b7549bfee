"""A tensor's values in two integers, made on the device: enough to check it and to compare it."""

import struct
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd multipliers


class Checksum(NamedTuple):
    name: str
    limits: tuple[float, float] | None
    fields: Tensor  # int64: 0 and a checksum; or 1 and the bits of a value beyond the limits

    @classmethod
    def of(cls, name: str, values: Tensor, limits: tuple[float, float] | None = None) -> Self:
        flat = values.flatten().double()
        bits = flat.view(torch.int64)
        fields = torch.stack([bits.new_zeros(()), checksum(bits)])
        if limits is not None and len(flat):
            bad, first = (flat.clamp(*limits) != flat).max(0, keepdim=True)
            fields = torch.where(bad, torch.cat([bad, bits[first]]), fields)
        return cls(name, limits, fields)

    def complaint(self, bits: int, where: str) -> str:
        (value,), (least, most) = struct.unpack("d", struct.pack("q", bits)), self.limits or (0, 0)
        return f"{self.name} holds {value:.9g}{where}: it must lie from {least:.9g} to {most:.9g}"


def summarise(ids: Tensor, scored: Tensor) -> Tensor:
    """Of flat int64 `ids`: the count, min(ids, 0) and max(ids, 0) of the `scored`; a checksum."""
    lowest, highest = F.pad(ids * scored, (0, 1)).aminmax()
    return torch.stack([scored.sum(), lowest, highest, checksum(ids)])


def checksum(values: Tensor) -> Tensor:
    """Of flat int64 `values`. It depends on their order."""
    mixed = (values * MIXERS[0]).add_(torch.arange(len(values), device=values.device))
    mixed *= MIXERS[1]
    return mixed.bitwise_xor_(mixed >> 32).mul_(MIXERS[0]).sum()
