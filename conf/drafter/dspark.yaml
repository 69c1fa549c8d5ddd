# DSpark: DFlash's backbone, with a Markov head and a confidence head.
defaults:
  - /dspark_settings@_here_
  - _self_
