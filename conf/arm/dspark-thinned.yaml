# @package _global_
# The published recipe at a quarter of the quick start's anchors, which makes a step cost about what EAGLE-3's does.
defaults:
  - dspark-sync
  - _self_
objective:
  anchors: 32
