# @package _global_
defaults:
  - large
  - _self_
target:
  name: meta-llama/Llama-3.1-8B-Instruct
