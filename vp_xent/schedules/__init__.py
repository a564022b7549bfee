"""The schedules, which are about to move to `core`."""
