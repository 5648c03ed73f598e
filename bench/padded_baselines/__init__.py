"""The baselines' equations in padded, dense PyTorch: the reference of their tests and benchmarks.

Each module has its model's name and defines `compute_loss(encoder, batch, targets)`, the `paper` loss of a
`bench.padded.PaddedBatch`. It reads the packed model's layers and calls none of its packed code.
"""

import pkgutil

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))
