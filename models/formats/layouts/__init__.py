"""How drafters lie in other programs' files. One layout for each kind of drafter serves import and export alike."""

from foredraft.models.formats.layouts.blocks import BlockLayout
from foredraft.models.formats.layouts.eagle3 import Eagle3Layout
from foredraft.models.formats.layouts.layout import Layout
from foredraft.models.formats.layouts.medusa import MedusaLayout
from foredraft.models.formats.layouts.mtp import MtpLayout

# An import takes the first that recognises its config. A block drafter's has keys by which EAGLE-3 is known.
LAYOUTS: dict[str, Layout] = {
    "dflash": BlockLayout(),
    "dspark": BlockLayout(),
    "eagle3": Eagle3Layout(),
    "mtp": MtpLayout(),
    "medusa": MedusaLayout(),
}
