# @package _global_
# What the presets for large targets share. On its own, it needs target.name.
drafter:
  layers: 2  # under ssd the second costs no time. format=ssd and llama.cpp need 1
  vocabulary: 32000
objective:
  vocabulary: 8192
data:
  max_new_tokens: 1024
  states_gb: 0
train:
  epochs: 2
  batch_tokens: 8192
  scratch_learning_rate: 1e-3
  weight_decay: 0.01
  head: true
  memory_gb: 0
decode:
  max_new_tokens: 512
