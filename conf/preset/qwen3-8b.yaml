# @package _global_
defaults:
  - large
  - _self_
target:
  name: Qwen/Qwen3-8B
