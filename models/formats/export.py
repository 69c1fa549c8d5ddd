"""Writing a drafter for another runtime, and proving that what was written is the drafter."""

import json
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.models.common.files import atomic, has_files, read_json, write_json
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.lineage import describe_target, same_weights
from foredraft.models.formats.runtimes import DEEPEST, DEFAULT_FORMAT, check_exportable
from foredraft.models.formats.serve_commands import serve_command
from foredraft.models.targets.experts import FP8

CARD_FIGURES = ("k", "tokens_per_round", "hit_rate", "tokens_per_second", "speedup")


def export_drafter(checkpoint: Checkpoint, format: str | None, out: Path, k: int | None = None) -> str:
    """Write `out` whole or not at all, and return the command that serves it.

    The default format is vLLM's. The default K is the best in the drafter's evaluation, or else the one it trained for.
    """
    format = format or DEFAULT_FORMAT
    layout = check_exportable(checkpoint.settings, checkpoint.target, format)
    k = (
        k
        or _evaluation(checkpoint).get("other_runtimes", {}).get("k")
        or checkpoint.recipe.get("objective", {}).get("k", 5)
    )
    k = min(k, DEEPEST.get(format, k), layout.deepest(checkpoint.settings) or k)
    check_free(out, checkpoint, format)
    # What FP8 stands for is exact only in float32.
    in_fp8 = checkpoint.settings.kind == "mtp" and checkpoint.target.fp8_block
    drafter = checkpoint.read(torch.float32 if in_fp8 else None)
    quantised = layout.quantise(drafter, checkpoint.weights)
    command, logits = serve_command(drafter, format, out.resolve(), k), _probe(drafter)
    made = {"checkpoint": checkpoint.digest, "format": format, "target": describe_target(checkpoint.target)}
    if conventions := layout.conventions(checkpoint.settings):
        made["conventions"] = conventions
    config = layout.config(drafter, format, k) | {"foredraft": made}
    if _up_to_date(out, config, command):
        del drafter, quantised
        _compare(out, checkpoint, logits)
        return command
    with atomic(out) as partial:
        write_json(partial / "config.json", config)
        (partial / "README.md").write_text(_card(checkpoint, format, command), encoding="utf-8")
        tensors = layout.tensors(drafter, format) | layout.extras(drafter, format, checkpoint.weights) | quantised
        del drafter, quantised  # one drafter in memory at a time
        _save(tensors, checkpoint, partial / "model.safetensors")
        _compare(partial, checkpoint, logits)
    return command


def check_free(out: Path, checkpoint: Checkpoint | None, format: str | None) -> None:
    """`out` must be empty, or hold this checkpoint's export in this format. None: no drafter exists yet."""
    if out.is_file():
        raise ForedraftError(f"{out} is a file, not a folder: change out")
    if has_files(out) and not (checkpoint and _holds(out, checkpoint, format or DEFAULT_FORMAT)):
        raise ForedraftError(f"{out} holds files other than this export: change out")


def _holds(out: Path, checkpoint: Checkpoint, format: str) -> bool:
    """An export for a fine-tune of the target is another export."""
    made = _stored_config(out).get("foredraft")
    if not isinstance(made, dict) or (made.get("checkpoint"), made.get("format")) != (checkpoint.digest, format):
        return False
    return same_weights(checkpoint.target, made["target"])


def _stored_config(out: Path) -> dict[str, Any]:
    config = read_json(out / "config.json") if (out / "config.json").is_file() else None
    return config if isinstance(config, dict) else {}


def _up_to_date(out: Path, config: dict[str, Any], command: str) -> bool:
    """An earlier export is written again if the target or the export has moved, or K has changed."""
    card = out / "README.md"
    whole = card.is_file() and (out / "model.safetensors").is_file()
    return whole and _stored_config(out) == json.loads(json.dumps(config)) and command in card.read_text("utf-8")


def _save(tensors: dict[str, Tensor], checkpoint: Checkpoint, path: Path) -> None:
    """Empties `tensors` as it goes. `save_file` would hold a drafter and its target's embedding and head at once."""
    kinds = {name: tensor.to("meta") for name, tensor in tensors.items()}
    for name in kinds.keys() & checkpoint.weights.keys():  # an imported tensor goes back in the type that it came in
        if FP8 not in (kinds[name].dtype, came := checkpoint.weights[name].dtype):  # a cast would lose FP8's scales
            kinds[name] = kinds[name].to(came)
    kinds = dict(sorted(kinds.items(), key=lambda item: -item[1].itemsize))  # widest first, so that all are aligned
    with path.open("wb") as file:
        file.write(safetensors_header(kinds))
        for name, kind in kinds.items():
            for chunk in tensors.pop(name).split(1024):
                if not chunk.float().isfinite().all():
                    raise ForedraftError(f"{checkpoint.label} holds values that are not finite, in what becomes {name}")
                file.write(chunk.to(kind.dtype).contiguous().view(torch.uint8).numpy().data)


def safetensors_header(tensors: dict[str, Tensor]) -> bytes:
    """What precedes the bytes of these tensors, in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        spelled = json.loads(safetensors.torch.save({name: torch.empty(0, dtype=tensor.dtype)})[8:])[name]["dtype"]
        entries[name] = {"dtype": spelled, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _compare(folder: Path, checkpoint: Checkpoint, logits: Tensor) -> None:
    """Through the import, which knows only what the files say."""
    export = Checkpoint(str(folder), checkpoint.target.name, "out")
    if export.taps != checkpoint.taps:
        raise ForedraftError(f"the export in {folder} does not read the taps of {checkpoint.label}")
    reloaded = _probe(export.read(dtype=None))
    if reloaded.shape != logits.shape or not (reloaded - logits).abs().max() <= 1e-3 * logits.abs().max():
        raise ForedraftError(f"the export in {folder} does not give the logits of {checkpoint.label}")


@torch.no_grad()
def _probe(drafter: TrainableDrafter) -> Tensor:
    """Logits at two depths, for fixed made-up tokens and taps."""
    generator, context = torch.Generator().manual_seed(0), _Scattered(torch.arange(8)[None] ** 4)
    tokens = torch.randint(drafter.source.sizes.vocabulary, (2, 1, 8), generator=generator)
    taps = torch.randn(1, 8, len(drafter.taps) * drafter.source.sizes.hidden, generator=generator)
    dtype = next(tensor.dtype for tensor in drafter.stored().values() if tensor.ndim > 1)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32, cache_enabled=False):
        first = drafter(tokens[0], drafter.read(taps), context)
        hidden = torch.cat([first.hidden, drafter(tokens[1], first.state, context).hidden])
    # A borrowed head is the same on both sides, so most of it can stay on disk.
    head = drafter.head.weight[: 1024 if "head.weight" in drafter.borrowed else None]
    return F.linear(hidden.to(head.dtype), head).float()


@dataclass
class _Scattered:
    """Causal attention among a few rows that stand far apart, where RoPE's scaling and a window both show."""

    positions: Tensor
    window: int | None = None

    def attention(self, layer: int, window: int | None) -> "_Scattered":
        return _Scattered(self.positions, window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        back = self.positions.T - self.positions
        seen = (back >= 0) & (back < (self.window or torch.inf))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2).flatten(2)

    def wanted(self, x: Tensor) -> Tensor:
        return x


def _card(checkpoint: Checkpoint, format: str, command: str) -> str:
    """Whatever a user wrote stands in a code block, where it stays text."""
    target = checkpoint.target.name
    sections = {
        "Target": describe_target(checkpoint.target),
        "Drafter": asdict(checkpoint.settings),
        "Evaluation in Foredraft's engine": _evaluation(checkpoint),
        "Validation, as ssd replayed on held-out answers": {} if checkpoint.target_changed else checkpoint.figures,
        "Recipe": {key: value for key, value in checkpoint.recipe.items() if key != "config"},  # it names hosts
    }
    blocks = {"Serve it": command} | {title: json.dumps(part, indent=2) for title, part in sections.items() if part}
    header = {"tags": ["speculative-decoding", checkpoint.settings.kind, "foredraft"]}
    header |= {} if Path(target).is_dir() else {"base_model": [target]}
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())
    body = "".join(f"\n## {title}\n\n{textwrap.indent(text, '    ')}\n" for title, text in blocks.items())
    return f"---\n{front}---\n\n# A drafter ({checkpoint.settings.kind}) for {format}, exported by Foredraft\n{body}"


def _evaluation(checkpoint: Checkpoint) -> dict[str, Any]:
    """From the `results.json` that `run` leaves beside the drafter, if it is of these very weights and target."""
    path = checkpoint.folder.parent / "results.json"
    try:
        results = read_json(path)
        if results["settings"]["drafter"] != checkpoint.digest or checkpoint.target_changed:
            return {}
        modes = {
            mode: {key: round(found[key], 3) for key in CARD_FIGURES if found.get(key) is not None}
            for mode, found in results["modes"].items()
        }
        elsewhere = {"other_runtimes": results["other_runtimes"]} if results.get("other_runtimes") else {}
        return {"prompts": results["prompts"], "hardware": results["settings"]["hardware"], **modes, **elsewhere}
    except (OSError, LookupError, TypeError, ForedraftError):  # there is none, or it is another program's
        return {}
