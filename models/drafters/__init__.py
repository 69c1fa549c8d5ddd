"""One module for each kind of trainable drafter. It names its class `DRAFTER`."""
