"""Triton kernels, one file per op. Each public function is a kernel of `fastsess.ops`."""
