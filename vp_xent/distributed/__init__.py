"""All that crosses ranks: shards, collectives, the rank check, DTensors and state dicts."""
