"""Sharded, offloaded training for PyTorch."""
