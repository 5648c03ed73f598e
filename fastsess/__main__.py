"""`python -m fastsess`, which `torchrun -m fastsess train …` needs."""

from fastsess.cli import main

main()
