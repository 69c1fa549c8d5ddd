"""What a drafter remembers of its target, to know it again and to tell a fine-tune from a stranger."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

MOST_FLIPPED = 0.42  # of two embeddings' signs; five standard deviations below chance


def describe_target(target: Source) -> dict[str, Any]:
    described = {key: getattr(target, key) for key in ("name", "fingerprint", "template")} | lineage(target)
    return described | ({"digest": target.digest} if target.weights.at_hand else {})


def same_weights(target: Source, described: dict[str, Any]) -> bool:
    """As far as can be told: a drafter of release 0.3.0 knows only its target's fingerprint."""
    if target.fingerprint != described["fingerprint"]:
        return False
    return "digest" not in described or not target.weights.at_hand or target.digest == described["digest"]


def lineage(target: Source) -> dict[str, Any]:
    return {"layers": target.layers, "signs": target.signs}


def related(target: Source, described: dict[str, Any]) -> bool:
    """Whether `target` can be a fine-tune of the described one."""
    if "signs" not in described:  # release 0.3.0 stored none, so unless its folder is there the user's word counts
        with suppress(ForedraftError):
            if Path(described["name"]).is_dir() and same_weights(original := Source(described["name"]), described):
                return related(target, lineage(original))
        return True
    if target.layers != described["layers"] or len(target.signs) != len(described["signs"]):
        return False
    flipped = (int(target.signs, 16) ^ int(described["signs"], 16)).bit_count()
    return flipped <= MOST_FLIPPED * 4 * len(target.signs)
