"""The compiler's own terms: symbolic integers, scalar expressions, lazy tensors and the program that they become."""
