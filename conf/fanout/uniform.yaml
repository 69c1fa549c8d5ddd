# As many guesses at each position.
_target_: foredraft.inference.speculator.fanout.uniform
