"""What a model needs to decode: its KV cache, attention against that, CUDA graphs, and its device."""
