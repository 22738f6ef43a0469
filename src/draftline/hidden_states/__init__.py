"""This package brings hidden states to the trainer.

It holds their sources, the prefetcher, the shared volume and the parity check.
"""
