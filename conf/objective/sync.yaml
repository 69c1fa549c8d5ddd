# The usual EAGLE-3 recipe: a fixed unroll that fades with depth.
name: sync
steps: 7
decay: 0.8
