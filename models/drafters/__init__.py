"""One module for each built-in kind of trainable drafter. It names its class `DRAFTER`."""
