"""EAGLE-3 as others publish and run it, written without any of Foredraft's code."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

TAPS = "eagle_aux_hidden_state_layer_ids"
LAYER = {"model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "rms_norm_eps": 0.01}


def tapped(config):
    return config.get("eagle_config", {}).get("use_aux_hidden_state", True)


def make(source, layer=(), speculators=False, prefix=None, embedding=None, dtype=torch.float32, **top):
    """The config and the tensors of a random drafter."""
    torch.manual_seed(2)
    layer, top = LAYER | dict(layer), {"draft_vocab_size": 16} | top
    hidden, mlp, head = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    q, kv = head * layer["num_attention_heads"], head * layer["num_key_value_heads"]
    taps = len(top.get(TAPS) or top.get("eagle_config", {}).get(TAPS) or range(3))
    shapes = {"fc": (hidden, taps * 32), "norm": (hidden,), "lm_head": (top["draft_vocab_size"], hidden)}
    shapes |= {"input_norm": (taps * 32,)} if top.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{tap}": (32,) for tap in range(taps) if top.get("fc_norm")}
    for n in range(layer["num_hidden_layers"]):
        width = hidden if n else 2 * hidden
        block = {"self_attn.q_proj": (q, width), "self_attn.k_proj": (kv, width), "self_attn.v_proj": (kv, width)}
        block |= {"self_attn.o_proj": (hidden, q), "mlp.down_proj": (hidden, mlp)}
        block |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (mlp, hidden))
        block |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"] + ["hidden_norm"] * (n == 0), (hidden,))
        block |= {f"self_attn.{x}_norm": (head,) for x in "qk" if layer["model_type"] == "qwen3"}
        shapes |= {f"{prefix or f'layers.{n}'}.{name}": shape for name, shape in block.items()}
    tensors = {
        f"{name}.weight": torch.randn(shape) / 4 if len(shape) > 1 else torch.rand(shape) + 0.5
        for name, shape in shapes.items()
    }
    for name, shape in shapes.items():
        key = "attention_bias" if "self_attn" in name else "mlp_bias"
        if (name.endswith("_proj") and layer.get(key)) or (name == "fc" and top.get("bias")):
            tensors[f"{name}.bias"] = torch.randn(shape[0])
    if top.get("bias"):  # SGLang's o_proj then has one too
        tensors[f"{prefix}.self_attn.o_proj.bias"] = torch.zeros(hidden)
    if not tapped(top):
        del tensors["fc.weight"]
    if embedding:
        tensors["embed_tokens.weight"] = torch.randn(32, hidden) if embedding == "own" else source.embedding().clone()
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    if top["draft_vocab_size"] < 32:
        kept = torch.arange(1, 32, 2)
        tensors |= {"d2t": kept - torch.arange(16), "t2d": torch.arange(32) % 2 == 1}
    if not speculators:
        return {"architectures": ["LlamaForCausalLMEagle3"], **layer, **top}, tensors
    named = {"speculators_model_type": "eagle3", "speculators_config": {"verifier": {"name_or_path": source.name}}}
    return {**named, "transformer_layer_config": layer, **top}, tensors


def write(folder, config, tensors, file="model.safetensors", shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"{index % shards}-{file}" if shards > 1 else file for index, name in enumerate(tensors)}
    for shard in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == shard}
        (torch.save if file.endswith(".bin") else save_file)(part, folder / shard)
    if shards > 1:
        (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": files}))
    return str(folder)


def read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@torch.no_grad()
def draft(config, weights, target, text, k):
    """What a runtime drafts after `text`, from transformers' own layers. Every step runs all rows again."""
    sizes = AutoConfig.for_model(**config.get("transformer_layer_config", config), attn_implementation="eager")
    weights = {name.replace("midlayer", "layers.0"): tensor.float() for name, tensor in weights.items()}
    attention, target = qwen3.Qwen3Attention if sizes.model_type == "qwen3" else llama.LlamaAttention, target.cpu()
    mlp = qwen3.Qwen3MLP if sizes.model_type == "qwen3" else llama.LlamaMLP
    embedding = weights.get("embed_tokens.weight", target.model.embed_tokens.weight)

    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], sizes.rms_norm_eps)

    def module(built, prefix):
        for name, parameter in built.named_parameters():
            parameter.data = weights[f"{prefix}.{name}"]
        return built

    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    nested = [tap + 1 for tap in config.get("eagle_config", {}).get(TAPS, [])]
    taps = torch.cat([states[tap] for tap in config.get(TAPS) or nested or [2, 4, 5]], -1)
    taps = (norm("input_norm", taps) if config.get("norm_before_fc") else taps).split(32, -1)
    taps = [norm(f"fc_norm.{i}", tap) if config.get("fc_norm") else tap for i, tap in enumerate(taps)]
    features, tokens = states[-1], text[1:]
    if tapped(config):
        features = F.linear(torch.cat(taps, -1), weights["fc.weight"], weights.get("fc.bias"))
    for _ in range(k):
        x, rows = features, len(tokens)
        rope = llama.LlamaRotaryEmbedding(sizes)(x, torch.arange(rows)[None])
        for n in range(sizes.num_hidden_layers):
            layer, never = f"layers.{n}", torch.full((rows, rows), -1e9)
            slides = getattr(sizes, "layer_types", None) and sizes.layer_types[n] == "sliding_attention"
            mask = never.triu(1) + (never.tril(-sizes.sliding_window) if slides else 0)
            if n == 0:
                normed = norm(f"{layer}.hidden_norm", x)
                entering = torch.cat([norm(f"{layer}.input_layernorm", embedding[tokens][None]), normed], -1)
                x = normed if config.get("norm_before_residual") else x
            else:
                entering = norm(f"{layer}.input_layernorm", x)
            x = x + module(attention(sizes, n), f"{layer}.self_attn")(entering, rope, mask)[0]
            x = x + module(mlp(sizes), f"{layer}.mlp")(norm(f"{layer}.post_attention_layernorm", x))
        column = int((norm("norm", x)[0, -1] @ weights["lm_head.weight"].T).argmax())
        tokens = [*tokens, column + (int(weights["d2t"][column]) if "d2t" in weights else 0)]
        features = torch.cat([features, (norm("norm", x) if config.get("norm_output") else x)[:, -1:]], 1)
    return tokens[-k:]
