# @package _global_
target:
  name: meta-llama/Llama-3.1-8B-Instruct
