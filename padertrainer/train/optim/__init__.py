"""Giving optimizers their parameters, choosing their kernels, and loading their state."""
