"""DFlash: the block backbone alone. Each mask predicts the token at its own position, whatever the others chose."""

from dataclasses import dataclass

from foredraft.models.block_drafter import BlockDrafter, BlockSettings


@dataclass
class DFlashSettings(BlockSettings):
    kind: str = "dflash"


class DFlash(BlockDrafter):
    Settings = DFlashSettings


DRAFTER = DFlash
