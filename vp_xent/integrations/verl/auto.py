"""Importing this module patches verl. Name it in `VERL_USE_EXTERNAL_MODULES`, for all workers."""

from vp_xent.integrations.verl import patch

patch()
