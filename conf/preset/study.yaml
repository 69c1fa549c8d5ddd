# @package _global_
# For a multirun over `arm` and `train.seed`. All runs share their answers, and stand beside them.
out: ${data.folder}/../${hydra:runtime.choices.arm}/${train.seed}
objective:
  stride: 2
  vocabulary: 8192
data:
  folder: runs/study/answers
train:
  seed: 0
