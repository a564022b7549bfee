"""Test the patches against the real frameworks."""

import sys
from importlib.metadata import version
from importlib.util import find_spec

# CI puts transformers 4 and its older huggingface_hub in front of the installed releases. It would
# then import the installed datasets and kernels, which need the newer huggingface_hub.
if find_spec("transformers") and version("transformers").startswith("4."):
    sys.modules.update(datasets=None, kernels=None)
