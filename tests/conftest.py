"""Set-up that must come before any test module is imported."""

import os

import torch

# Triton reads this as each kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
