"""How hidden states reach the trainer: their sources, prefetching, the shared volume and the parity check."""
