"""Settings under the key `api`."""

from dataclasses import dataclass

from foredraft.models.errors import require, require_at_least

# Not a setting, because settings are stored with checkpoints and show in the list of processes.
KEY_VARIABLE = "FOREDRAFT_API_KEY"
MOST_ROWS = 4096


@dataclass
class ApiSettings:
    address: str = "127.0.0.1:8000"  # HOST:PORT; port 0 takes a free one
    model: str | None = None  # the name that clients ask for; null: the target's
    batch: int | None = None  # answers decoded at once; null: by the device and its free memory
    context: int | None = None  # tokens in a prompt and its answer; null: the target's, up to 4,096
    queue: int = 256  # answers that may wait for a row
    body_mb: float = 2.0
    grace: int = 300  # seconds that running answers get after SIGTERM

    def __post_init__(self) -> None:
        require(self.batch is None or 1 <= self.batch <= MOST_ROWS, "api.batch", self.batch, f"from 1 to {MOST_ROWS}")
        require_at_least(2, "api", context=self.context)
        require_at_least(0, "api", queue=self.queue, grace=self.grace)
        require(0.001 <= self.body_mb <= 2000, "api.body_mb", self.body_mb, "from 0.001 to 2000")
