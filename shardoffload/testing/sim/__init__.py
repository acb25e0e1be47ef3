"""The device type "sim": torch's PrivateUse1 backend, written in Python.

A sim tensor is a plain tensor whose bytes lie in host memory. Each operation runs at once, as the CPU's kernel on
CPU aliases of its arguments (`kernels.py`, `storage.py`). What a GPU would do later is checked instead of delayed:
`order.py` raises unless streams, events or the host have ordered each access after those that it conflicts with.
Only copies to and from pinned memory really are late (`pinned.py`). `install.py` adds the type to torch.
`timing.py` reports the work to a clock, if the device has one.
"""
