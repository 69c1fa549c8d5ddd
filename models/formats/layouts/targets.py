"""Beside which targets each runtime can run a drafter. Runtimes go by the outer config, so this does too."""

from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

# Where vLLM has no class of its own it runs transformers' model, which gives taps. These types give none.
VLLM_WITHOUT_TAPS = frozenset(
    """
    bamba blip-2 bloom cohere cohere2 cohere2_vision cosmos3_edge dory dots3_note dots3_note_text ernie4_5_moe
    ernie4_5_vl_moe exaone4 exaone_moe falcon falcon_h1 falcon_mamba flint gemma3n gemma3n_text glm4 glm4_moe
    glm4_moe_lite glm4v glm4v_moe glm_ocr gpt2 granite4_vision granitemoehybrid hrm_text hy_v3 hy_v4 hy_v4_vl
    hyperclovax idefics3 inkling_mm_model inkling_text internvl jamba lfm2 lfm2_moe lfm2_vl lfm3_vl llava_next
    llava_next_video llava_onevision longcat_flash mamba mamba2 mimo mixtral molmo2 molmo3 moss_transcribe_diarize
    nemotron olmo_hybrid opt paddleocr_vl paligemma param2moe qianfan_ocr qwen2_5_omni_thinker qwen2_vl sarvam_moe
    smolvlm step3p7 zamba2 zaya
    """.split()  # noqa: SIM905
)
VLLM_ON_TRANSFORMERS = ("gemma2", "gemma3", "gemma3_text")  # their own classes give none, transformers' do
# The others give taps beside these types. SGLang's Gemma 3 gives a layer's MLP output in place of its whole output.
WITH_TAPS = {
    "sglang": frozenset(
        """
        apertus deepseek_v2 deepseek_v3 deepseek_v32 exaone_moe gemma4 gemma4_text gemma4_unified glm4_moe glm4_moe_lite
        glm_moe_dsa gpt_oss internlm3 kimi_k25 llama llama4 llama4_text mellum minimax_m2 ministral3 mistral phi3 qwen2
        qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl
        qwen3_vl_moe
        """.split()  # noqa: SIM905
    ),
    "vllm-ascend": {"deepseek_v3", "llama", "ministral", "mistral", "qwen2", "qwen3", "qwen3_moe"},
    "llama.cpp": {"llama", "ministral", "mistral", "mixtral", "qwen3", "qwen3_moe"},
    "ssd": {"llama"},
}
# Those that both runtimes build on their class for DeepSeek, which treats taps in its own way.
DEEPSEEK_LIKE = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "kimi_k25")

_QUANTISATIONS = {"auto-round", "awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8", "quark"}
QUANTISATIONS = {
    **dict.fromkeys(["vllm", "speculators"], _QUANTISATIONS | {"fbgemm_fp8", "torchao"}),
    "sglang": _QUANTISATIONS | {"bitsandbytes"},
}
WITH_LORA = ("vllm", "speculators", "sglang")
BEYOND_LORA = ("use_dora", "modules_to_save", "lora_bias", "alpha_pattern", "rank_pattern", "trainable_token_indices")


def model_type(target: Source) -> str:
    return target.weights.config["model_type"]


def gives_taps(format: str, target: Source) -> bool:
    if format in WITH_TAPS:
        return model_type(target) in WITH_TAPS[format]
    return model_type(target) not in VLLM_WITHOUT_TAPS


def check_servable(format: str, target: Source) -> None:
    """Refuse a target that the runtime does not load as we do, or beside which it runs no drafter of any kind."""
    kind = model_type(target)
    # It must lend the drafter its embedding and head.
    if format == "sglang" and not gives_taps(format, target) and kind != "mimo":
        raise ForedraftError(f"format=sglang is not known to run a drafter beside a {kind} target: set format=vllm")
    method = target.quantisation.get("quant_method")
    if method and method not in QUANTISATIONS.get(format, {"fp8"}):
        raise ForedraftError(
            f"format={format} does not load a target quantised by {method}: "
            f"set target.name to the model that {target.name} was made from"
        )
    if target.adapter and not (format in WITH_LORA and _is_plain_lora(target)):
        raise ForedraftError(
            f"format={format} cannot serve the adapter {target.name} beside a drafter: "
            "set target.name to the model that PEFT's merge_and_unload makes of it"
        )


def _is_plain_lora(target: Source) -> bool:
    """And only in the layers: a drafter is lent the base's embedding and head."""
    config, names = (target.adapter.config, list(target.adapter)) if target.adapter else ({}, [])
    plain = config.get("peft_type") == "LORA" and config.get("bias", "none") == "none"
    at_the_ends = any("embed_tokens" in name or "lm_head" in name for name in names)
    return plain and not at_the_ends and not any(config.get(key) for key in BEYOND_LORA)
