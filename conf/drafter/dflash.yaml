# DFlash: a block of masks, drafted in one pass.
defaults:
  - /dflash_settings@_here_
  - _self_
