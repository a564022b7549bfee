"""These adapters offer other libraries' losses by name and signature, without importing them.

Only the names in each module's `__all__` are public.
"""

from vp_xent.compat import apex, liger, megatron, popxl, unsloth, verl

__all__ = ["apex", "liger", "megatron", "popxl", "unsloth", "verl"]
