# Soft cross-entropy against the target's distribution.
_target_: foredraft.train.objective.loss_functions.cross_entropy
