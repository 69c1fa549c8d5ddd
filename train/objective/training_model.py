"""The one place that chooses how a drafter is trained."""

from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.common.hardware import DTYPES
from foredraft.models.drafter import TrainableDrafter
from foredraft.train.feed import Order
from foredraft.train.objective.blocks import BlockTraining
from foredraft.train.objective.depth_weights import make_objective
from foredraft.train.objective.interface import TrainingModel
from foredraft.train.objective.loss_functions import make_loss
from foredraft.train.objective.unroll import Unroll
from foredraft.train.settings import ObjectiveSettings, TrainSettings


def make_training_model(
    drafter: TrainableDrafter, objective: ObjectiveSettings, settings: TrainSettings, k: int, feed: Order
) -> TrainingModel:
    dtype, source = DTYPES[settings.dtype], drafter.source
    drafter.embedding.to(dtype)
    drafter.head.weight.requires_grad &= settings.head
    teacher_head = source.head()[drafter.vocabulary].to(dtype)
    loss_vocabulary = None if settings.joint else objective.vocabulary  # the target's own head learns whole
    frequent = feed.frequent_tokens(source.sizes.vocabulary, loss_vocabulary, drafter.vocabulary)
    if isinstance(drafter, BlockDrafter):
        return BlockTraining(drafter, objective, k, teacher_head, frequent)
    depth_weights, loss = make_objective(objective, k), make_loss(objective.loss, objective.l1 or 0.0)
    return Unroll(drafter, depth_weights, teacher_head, objective.chain_stride, frequent, loss)
