# The SSD paper's series, from the drafter's profile.
_target_: foredraft.inference.speculator.fanout.geometric
