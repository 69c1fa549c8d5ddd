# @package _global_
# A large target's defaults, whatever the target's size. On its own, it needs target.name.
defaults_for: large
