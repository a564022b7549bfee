"""This package holds the shards, the collectives, the rank check, DTensors and state dicts."""
