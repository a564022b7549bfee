"""Checksums that are made on the device, so that ranks can compare tensors in a few integers."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd multipliers


def mix(values: Tensor, salts: Tensor) -> Tensor:
    """Hash each int64 value together with its salt."""
    mixed = (values * MIXERS[0] + salts).mul_(MIXERS[1])
    return mixed.bitwise_xor_(mixed >> 32).mul_(MIXERS[0])


def checksum(values: Tensor) -> Tensor:
    """Return a 0-d checksum of flat int64 `values`, which depends on their order."""
    return mix(values, torch.arange(len(values), device=values.device)).sum()


def summarize_ids(ids: Tensor, valid: Tensor) -> Tensor:
    """Return the count, min(ids, 0) and max(ids, 0) of the `valid` ids, and a checksum of all."""
    lowest, highest = F.pad(ids * valid, (0, 1)).aminmax()
    return torch.stack([valid.sum(), lowest, highest, checksum(ids)])
