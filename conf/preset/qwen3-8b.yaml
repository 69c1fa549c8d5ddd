# @package _global_
target:
  name: Qwen/Qwen3-8B
