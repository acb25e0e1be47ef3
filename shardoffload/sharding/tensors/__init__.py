"""Tensors that have the whole shape, and hold one rank's flat range of the values."""
