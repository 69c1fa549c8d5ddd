# @package _global_
# Two layers of DSpark that draft five tokens, trained in all three layouts.
defaults:
  - override /drafter: dspark
  - _self_
drafter:
  block_size: 5
