# @package _global_
# For nodes of 8 x 80 GB, with two ranks each: a rank splits its copy of the target over four devices.
target:
  name: meta-llama/Llama-3.3-70B-Instruct
train:
  strategy: fsdp
  accumulation: 4
