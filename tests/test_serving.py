"""Which runtime takes which target, and the commands that an export prints."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import families
import pytest
import tiny
import torch
from safetensors.torch import save_file
from test_export import saved
from transformers import AutoConfig

from foredraft.models.drafter import drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats import serve_commands
from foredraft.models.formats.export import export_drafter
from foredraft.models.formats.runtimes import check_exportable, design
from foredraft.models.source import Source

# What the paper's engine asks of its environment and paths, and then what it was given.
ENGINE = """
import json, os
assert os.environ["SSD_HF_CACHE"] and os.environ["SSD_DATASET_DIR"]
SamplingParams = dict
class LLM:
    def __init__(self, target, draft, **options):
        words = [[word for word in ("llama", "qwen", "eagle") if word in path.lower()] for path in (target, draft)]
        assert words == [["llama"], ["llama", "eagle"]]
        self.given = [os.path.dirname(target), os.path.realpath(target), os.path.realpath(draft), options["num_gpus"]]
    def generate(self, prompts, sampling):
        return [json.dumps(self.given)]
"""


@pytest.mark.parametrize(
    ("family", "refused"),
    [
        ("mixtral", {("eagle3", "vllm"), ("eagle3", "vllm-ascend"), ("eagle3", "sglang"), ("mtp", "sglang")}),
        ("qwen2_moe", {("eagle3", "vllm-ascend")}),
        ("glm4_moe", {("eagle3", "vllm"), ("eagle3", "vllm-ascend")}),
        ("mimo", {("eagle3", "vllm"), ("eagle3", "vllm-ascend"), ("eagle3", "sglang"), ("medusa", "vllm")}),
    ],
)
def test_a_target_beside_which_the_runtime_cannot_draft_is_refused(tmp_path, family, refused):
    if family in ("glm4_moe", "mimo"):
        target = families.make_with_mtp(tmp_path, family)
    else:
        experts = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        target = tiny.make_target(tmp_path, family, **(experts if family == "qwen2_moe" else {}))
    pairs = [(kind, format) for kind in ("eagle3", "mtp") for format in ("vllm", "vllm-ascend", "sglang")]
    assert {pair for pair in [*pairs, ("medusa", "vllm")] if not runs(target, *pair)} == refused


def configured(folder, kind, **keys):
    """A target that is only a config, at its family's real sizes."""
    AutoConfig.for_model(kind, **keys).save_pretrained(folder)
    return Source(str(folder))


def runs(target, kind, format):
    try:
        check_exportable(design(drafter_settings(kind), target, format), target, format)
    except ForedraftError as refusal:
        assert re.search(": (set |it goes to)", str(refusal))
        return False
    return True


@pytest.mark.parametrize(
    ("kind", "eagle3", "mtp"),
    [
        ("gpt_oss", "vllm sglang", ""),
        ("gemma2", "vllm", ""),
        ("gemma3", "vllm", ""),
        ("gemma4_text", "vllm sglang", ""),
        ("glm_moe_dsa", "vllm sglang", ""),
        ("glm4_moe_lite", "sglang", "vllm sglang"),
        ("granitemoe", "vllm", "vllm"),
        ("granitemoehybrid", "", ""),
        ("llama4", "vllm sglang", ""),
        ("mistral3", "vllm", ""),
        ("phi3", "vllm sglang", ""),
        ("qwen3_5", "vllm sglang", "vllm sglang"),
        ("qwen3_next", "vllm sglang", "vllm sglang"),
        ("smollm3", "vllm", "vllm"),
    ],
)
def test_a_family_goes_to_the_runtimes_that_can_draft_beside_it(tmp_path, kind, eagle3, mtp):
    target = configured(tmp_path, kind)
    for drafter, formats in ("eagle3", eagle3), ("mtp", mtp):
        assert [
            format for format in ("vllm", "sglang", "llama.cpp") if runs(target, drafter, format)
        ] == formats.split()


@pytest.mark.parametrize(
    ("method", "formats"), [("awq", ["vllm", "sglang"]), ("bitsandbytes", ["sglang"]), ("hqq", [])]
)
def test_beside_a_quantised_target_eagle3_goes_where_that_loads(tmp_path, method, formats):
    target = configured(tmp_path, "llama", quantization_config={"quant_method": method})
    assert [format for format in ("vllm", "sglang", "llama.cpp") if runs(target, "eagle3", format)] == formats
    assert not runs(target, "mtp", "vllm") and not runs(target, "mtp", "sglang")


def test_a_family_without_a_native_layer_is_refused_before_training(tmp_path):
    with pytest.raises(ForedraftError, match=r"no layer of gemma2's kind: set drafter\.native=false"):
        design(drafter_settings("mtp", native=True), configured(tmp_path, "gemma2"), None)


def test_gemma_is_served_on_transformers_model_which_gives_taps(tmp_path):
    target = tiny.make_target(tmp_path / "target", "gemma2")
    assert export_drafter(saved(target, tmp_path), "vllm", tmp_path / "export").endswith("--model-impl transformers")


def test_an_adapter_is_served_on_its_base_unless_it_is_more_than_lora(source, tmp_path):
    def adapter(module="layers.0.mlp.up_proj", **keys):
        config = {"peft_type": "LORA", "r": 24, "base_model_name_or_path": source.name} | keys
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        tensors = {f"base_model.model.model.{module}.lora_A.weight": torch.ones(24, 32)}
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        return Source(str(tmp_path))

    drafter = tiny.make_drafter(adapter())
    vllm, sglang = (
        shlex.split(serve_commands.serve_command(drafter, each, tmp_path, 3)) for each in ("vllm", "sglang")
    )
    assert vllm[2] == sglang[3] == source.name
    assert vllm[-5:] == ["--enable-lora", "--lora-modules", f"adapter={tmp_path}", "--max-lora-rank", "32"]
    assert sglang[-3:] == ["--enable-lora", "--lora-paths", f"adapter={tmp_path}"]
    assert runs(adapter(), "eagle3", "vllm") and not runs(adapter(), "eagle3", "llama.cpp")
    assert not runs(adapter(use_dora=True), "eagle3", "vllm") and not runs(adapter("embed_tokens"), "eagle3", "vllm")


@pytest.mark.parametrize(
    ("family", "key", "values"), [("glm4_moe", "norm_output", [True, False, True]), ("mimo", "taps", [[8], [8], None])]
)
def test_a_new_mtp_is_run_as_its_runtime_will_run_it(tmp_path, family, key, values):
    target = families.make_with_mtp(tmp_path, family)
    designs = [design(drafter_settings("mtp"), target, format) for format in ("vllm", "vllm-ascend", "sglang")]
    assert [getattr(settings, key) for settings in designs] == values
    assert getattr(design(drafter_settings("mtp"), target, None), key) == values[0]


def test_only_vllm_ascend_wants_mtps_heads_to_add_up_to_the_width(tmp_path):
    target = tiny.make_target(tmp_path, "qwen3", head_dim=16)
    settings = design(drafter_settings("mtp"), target, "vllm")
    with pytest.raises(ForedraftError, match="builds MTP with heads of 8"):
        check_exportable(settings, target, "vllm-ascend")


@pytest.mark.parametrize(
    ("format", "gigabytes", "devices"),
    [("vllm", 16, None), ("vllm", 66, "2"), ("speculators", 141, "4"), ("sglang", 141, "4"), ("vllm", 700, "4")],
)
def test_a_large_target_is_split_as_far_as_its_four_heads_allow(
    source, tmp_path, monkeypatch, format, gigabytes, devices
):
    monkeypatch.setattr(Source, "weight_bytes", lambda *_: gigabytes * 1e9)
    words = shlex.split(serve_commands.serve_command(tiny.make_drafter(source), format, tmp_path, 3))
    assert dict(pairwise(words)).get("--tensor-parallel-size") == devices


def test_a_speculators_export_is_served_with_its_target_named(source, tmp_path):
    command = export_drafter(saved(source, tmp_path), "speculators", tmp_path / "export", 3)
    speculation = {"method": "eagle3", "model": str(tmp_path / "export"), "num_speculative_tokens": 3}
    assert shlex.split(command) == ["vllm", "serve", source.name, "--speculative-config", json.dumps(speculation)]


def test_the_papers_engine_gets_paths_that_it_accepts(tmp_path):
    target, out = tiny.make_target(tmp_path / "the eagle's llama"), tmp_path / "qwen out"
    command = export_drafter(saved(target, tmp_path, settings=design(drafter_settings(), target, "ssd")), "ssd", out)
    (tmp_path / "ssd.py").write_text(ENGINE)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    links, *given = json.loads(subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=path))
    shutil.rmtree(links)
    assert given == [target.name, str(out), 2]
