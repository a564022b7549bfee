"""What the operations share: a chunk's forward and backward, the schedules and the objectives."""
