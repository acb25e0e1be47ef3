"""Arithmetic on flat tensors, in one pass over memory. It knows nothing of tiers, ranks or parameters.

Note [The same bits on any processor]
A kernel has three forms: separate torch operations, a Numba loop for the host (`host.py`), and a Triton kernel for
CUDA (`gpu.py`). All three round after every operation, in the same order, with no fused multiply-add and with exact
division and square roots. So an element's result does not depend on which form, processor or tile it falls to.
"""
