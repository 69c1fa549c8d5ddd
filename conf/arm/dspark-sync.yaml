# @package _global_
# The same with the published recipe: the usual layout alone, at every anchor, with weights of exp(-j/4).
defaults:
  - dspark-ssd
  - _self_
objective:
  name: sync
  decay: 0.7788
