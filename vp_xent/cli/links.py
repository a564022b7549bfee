"""A model of the time that a step loses to its collectives: rings, over links that are alike."""

from typing import NamedTuple

from vp_xent.cli.forecast import Forecast
from vp_xent.cli.traffic import ALL_GATHER, ALL_REDUCE, Message


class Link(NamedTuple):
    bandwidth: float  # bytes a second, in each direction
    latency: float  # seconds for each hop
    basis: str


PRESETS = {
    "nvlink4": Link(
        360e9, 2e-6, "NVLink 4 at 80% of its 450 GB/s, on one fabric (most end at 8 GPUs)"
    ),
    "ib400": Link(45e9, 5e-6, "InfiniBand at 90% of its 400 Gb/s, with every hop through one port"),
}


def ring_seconds(message: Message, ranks: int, link: Link) -> float:
    """Each hop passes on one rank's part. An all-reduce goes round twice: to sum, and to share."""
    part = message.size if message.collective == ALL_GATHER else message.size / ranks
    hops = (ranks - 1) * (2 if message.collective == ALL_REDUCE else 1)
    return hops * (link.latency + part / link.bandwidth)


def exposed_seconds(step: Forecast, rate: float, link: Link) -> float:
    """What of the collectives outlasts the products beside them, at `rate` operations a second."""
    return sum(
        max(ring_seconds(message, step.ranks, link) - message.beside / rate, 0)
        for message in step.messages
    )
