"""Every vLLM beside which Foredraft is installed runs this, so it imports nothing else of ours."""

import sys

REGISTRY = "vllm.v1.worker.gpu.spec_decode.speculator_config"


def register() -> None:
    """A vLLM that has the registry has imported it by now, with its configs. An older one is left as it is."""
    if add := getattr(sys.modules.get(REGISTRY), "register_speculative_method", None):
        add("foredraft", "foredraft.inference.vllm_plugin.config.Config")
