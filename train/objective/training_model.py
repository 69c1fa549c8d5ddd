"""The module that the trainer steps: a drafter with its objective and loss."""

from foredraft.models.common.hardware import DTYPES
from foredraft.models.drafter import TrainableDrafter
from foredraft.train.feed import Order
from foredraft.train.objective.depth_weights import make_objective
from foredraft.train.objective.unroll import Unroll
from foredraft.train.settings import ObjectiveSettings, TrainSettings


def make_training_model(
    drafter: TrainableDrafter, objective: ObjectiveSettings, settings: TrainSettings, k: int, feed: Order
) -> Unroll:
    dtype, source = DTYPES[settings.dtype], drafter.source
    drafter.embedding.to(dtype)
    drafter.head.weight.requires_grad &= settings.head
    teacher_head = source.head()[drafter.vocabulary].to(dtype)
    stride = 1 if objective.name == "sync" else objective.stride
    scored = None if settings.joint else objective.vocabulary  # the target's own head learns whole
    frequent = feed.frequent_tokens(source.sizes.vocabulary, scored, drafter.vocabulary)
    return Unroll(drafter, make_objective(objective, k), teacher_head, stride, frequent)
