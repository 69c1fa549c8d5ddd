"""`python -m foredraft`, which is also how torchrun and accelerate start it."""

from foredraft.cli import main

main()
