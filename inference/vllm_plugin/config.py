"""For vLLM 0.36: the setup of the speculative method `foredraft`."""

import copy
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from foredraft.inference.vllm_plugin.remote import connect
from foredraft.models.errors import ForedraftError


class Config(SpeculatorConfig):
    speculator_class = "foredraft.inference.vllm_plugin.speculator.Speculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def configure(cls, spec: Any) -> None:
        """vLLM builds its model for the taps, so the service must be there to name them."""
        super().configure(spec)
        if spec.num_speculative_tokens is None:
            raise ForedraftError("vLLM's speculative config has no num_speculative_tokens: set it, to 5 for example")
        client = connect(spec.target_model_config.model, spec.num_speculative_tokens, spec.speculator_options or {})
        client.close()
        if client.taps is None:
            raise ForedraftError(f"no service answers at {client.replicas[0]}: start `foredraft serve` before vLLM")
        spec.draft_model_config = draft = copy.copy(spec.target_model_config)
        draft.hf_config = copy.deepcopy(draft.hf_config)
        draft.hf_config.foredraft_taps = list(client.taps)
        # The tap past the layers is the normed last state, which vLLM hands over anyway.
        draft.hf_config.eagle_aux_hidden_state_layer_ids = [tap for tap in client.taps if tap <= client.target.layers]

    @property
    def uses_aux_hidden_states(self) -> bool:
        return bool(self.spec_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids)
