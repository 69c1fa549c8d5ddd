# @package _global_
# The control without a Markov head.
defaults:
  - override /drafter: dflash
  - _self_
drafter:
  block_size: 6
