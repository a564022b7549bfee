"""Test the patches against the real frameworks."""

import sys
from importlib.metadata import version
from importlib.util import find_spec

# CI puts transformers 4 and its older hub in front of an environment that was made for 5. These two
# packages of that environment cannot use the older hub, and transformers 4 would import them.
if find_spec("transformers") and version("transformers").startswith("4."):
    sys.modules.update(datasets=None, kernels=None)
