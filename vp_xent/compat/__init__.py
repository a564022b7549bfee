"""Other libraries' losses, by their own names and arguments. Those libraries are not needed.

Only the names in each module's `__all__` are public.
"""

from vp_xent.compat import apex, liger, megatron, popxl, unsloth, verl

__all__ = ["apex", "liger", "megatron", "popxl", "unsloth", "verl"]
