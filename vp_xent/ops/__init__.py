"""One file for each operation: its autograd function and its operators. Start at `linear_ce`."""
