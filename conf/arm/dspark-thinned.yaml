# @package _global_
# The published recipe on a quarter of the quick start's anchors, for a comparison at equal time.
defaults:
  - dspark-sync
  - _self_
objective:
  anchors: 32
