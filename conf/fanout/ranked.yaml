# The likeliest outcomes.
_target_: foredraft.inference.speculator.fanout.ranked
