# The defaults are those of conf/schema.py.
defaults:
  - schema
  - drafter: eagle3
  - objective: ssd
  - loss: cross_entropy
  - fanout: null
  - preset: null
  - arm: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  # Each command writes into `out` alone.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: multirun
    subdir: .
