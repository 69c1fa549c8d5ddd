"""What a drafter stores about its target, to recognise it and to tell a fine-tune from an unrelated model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

MAX_FLIPPED_SIGNS = 0.42  # as a fraction: five standard deviations below chance


def describe_target(target: Source) -> dict[str, Any]:
    described = {"name": target.name, "fingerprint": target.fingerprint, "template": target.template} | lineage(target)
    if target.weights.at_hand:
        described["digest"] = target.digest
    return described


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
            original = Source(described["name"]) if Path(described["name"]).is_dir() else None
            if original and same_weights(original, described):
                return related(target, lineage(original))
        return True
    if target.layers != described["layers"] or len(target.signs) != len(described["signs"]):
        return False
    flipped = (int(target.signs, 16) ^ int(described["signs"], 16)).bit_count()
    return flipped <= MAX_FLIPPED_SIGNS * 4 * len(target.signs)  # four signs a hex digit
