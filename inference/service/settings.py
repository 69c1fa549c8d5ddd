"""Settings under the key `serve`."""

from dataclasses import dataclass

from foredraft.inference.settings import LARGEST_BUDGET
from foredraft.models.errors import require, require_at_least

MOST_ROWS = 4096  # requests of one client, or of one pass


@dataclass
class ServeSettings:
    address: str = "127.0.0.1:7710"  # HOST:PORT or ipc://PATH; port 0 takes a free one
    keys: str | None = None  # a folder of CURVE keys, made on first use; any address but this machine's needs it
    metrics: str | None = "127.0.0.1:7711"  # for /metrics and /health
    metrics_tls: str | None = None  # a folder with cert.pem, key.pem and clients.pem; needed like keys
    batch: int = 32  # requests in one pass of the drafter
    budget: int = 64  # the most that a verifier gets, whatever it asks for
    shrink: bool = True  # false: every budget is drafted in full, and verifiers wait for that
    clients: int = 128
    context: int = 8192  # tokens in one request, its answer included
    tokens: int = 2**20  # cache for all clients together
    message_mb: float = 256.0
    idle: float = 60.0  # seconds of silence after which a client is forgotten

    def __post_init__(self) -> None:
        require_at_least(1, "serve", clients=self.clients, context=self.context)
        require(1 <= self.batch <= MOST_ROWS, "serve.batch", self.batch, f"at least 1 and at most {MOST_ROWS}")
        require(self.tokens >= self.context, "serve.tokens", self.tokens, f"at least serve.context={self.context}")
        require(1 <= self.budget <= LARGEST_BUDGET, "serve.budget", self.budget, f"from 1 to {LARGEST_BUDGET}")
        require(0.01 <= self.message_mb <= 2000, "serve.message_mb", self.message_mb, "from 0.01 to 2000")
        require(0 < self.idle <= 86400, "serve.idle", self.idle, "above 0 and at most 86400")

    @property
    def message_bytes(self) -> int:
        return int(self.message_mb * 1e6)
