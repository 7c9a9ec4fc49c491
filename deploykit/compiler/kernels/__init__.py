"""Kernels as TIR, and from there as assembly. TVM is used in this package and nowhere else."""
