# @package _global_
# Goes beside a target's preset, as in preset=[qwen3-8b,ascend]. Not run on an NPU: see docs/scaling.md.
target:
  device: npu  # without torch_npu that is an error, not a slow run on the CPU
format: vllm-ascend
