"""The target's states from a vLLM that runs it. Only its embedding, final norm and head are read here."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from foredraft.data.answers.connection import Connection
from foredraft.data.answers.state_files import named_file
from foredraft.data.settings import ServerSettings
from foredraft.data.states import States
from foredraft.models.errors import MALFORMED, ForedraftError, first_line
from foredraft.models.source import Source

TOP_TOKENS = 16  # whose log-probabilities are held to those that follow from the last state
LOGIT_TOLERANCE = 0.025  # relative. In bfloat16 the right layer is off by up to 0.006, and the one before by far more


class TapServer:
    """A `Reader`. Every reply is checked, since a server may come back from a restart as another."""

    ahead = 4

    def __init__(
        self, source: Source, settings: ServerSettings, taps: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.source, self.taps, self.dtype, self.device = source, taps, dtype, device
        self.layers, self.hidden = source.layers, source.sizes.hidden
        self._norm, self._head, self._transform = _final_norm(source), source.head(), source.logit_transform
        self._connection = Connection(settings, advice=f"Start it with: {serve_command(source, settings, taps)}")
        try:
            self._model, self._context = self._connection.choose_model(source)
            self._read(source.tokenizer.encode("Once upon a time")[: self._context - 1])
        except BaseException:
            self._connection.close()
            raise
        self._threads = ThreadPool(settings.concurrency)  # daemons, so that an interrupt waits for no reply

    def read(self, texts: Sequence[list[int]]) -> Iterator[States]:
        """The requests go out at once."""
        return self._threads.imap(self._read, texts)

    def require_context(self, tokens: int) -> None:
        if tokens > self._context:
            raise self._connection.error(f"takes {self._context} tokens: set its --max-model-len to {tokens} or more")

    def close(self) -> None:
        self._threads.terminate()
        self._connection.close()

    def _read(self, text: list[int]) -> States:
        reply, ids, tensors = self._request(text)
        states, tokens = tensors.get("hidden_states"), tensors.get("token_ids")
        if states is None or tokens is None or tokens.tolist() != text:
            raise self._connection.error("wrote the states of another text than it was sent")
        shape = [len(text), len(ids), self.hidden]
        if list(states.shape) != shape or not states.is_floating_point():
            raise self._connection.error(f"gave {states.dtype} states of shape {list(states.shape)}, not {shape}")
        by_id = dict(zip(ids, states.unbind(1), strict=True))
        by_id[self.layers + 1] = self._norm(by_id[self.layers].float())
        self._check_logits(by_id[self.layers + 1][-1], reply)
        return {str(tap): by_id[tap].to(self.dtype) for tap in {*self.taps, self.layers + 1}}

    def _request(self, text: list[int]) -> tuple[Any, list[int], dict[str, Tensor]]:
        """The reply, the server's layer ids, and the tensors of its file."""
        connection = self._connection
        body = {"model": self._model, "prompt": text, "max_tokens": 1, "temperature": 0}
        body |= {"logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True}
        for _ in range(connection.settings.retries + 1):
            reply = connection.complete(body)
            if _aborted(reply):
                problem = "aborts our requests"
                continue
            path = self._file_of(reply)
            try:
                tensors = load(connection.files.take(path))
            except (SafetensorError, TimeoutError):  # the server replies first, and may stop before it writes
                problem = f"did not finish writing {path}, so its disk may be full"
            except OSError as error:
                raise connection.error(f"wrote a file that cannot be read and deleted: {first_line(error)}") from None
            else:
                return reply, self._layer_ids(path), tensors
        raise connection.error(problem)

    def _file_of(self, reply: Any) -> Path:
        if (named := named_file(reply)) is None:
            raise self._connection.error("gives no hidden states")
        if (path := self._connection.files.find(reply)) is None:
            raise self._connection.error(f"names {named}, which is not this request's file in a folder that both see")
        return path

    def _layer_ids(self, path: Path) -> list[int]:
        """vLLM reports them nowhere, so `serve_command` puts them into the name of the files' folder."""
        if not re.fullmatch(r"layers-[0-9]+(,[0-9]+)*", path.parent.name):
            raise self._connection.error(f"writes to {path.parent}, whose name does not give its layer ids")
        ids = sorted(map(int, path.parent.name.removeprefix("layers-").split(",")))
        needed = layer_ids(self.taps, self.layers)
        if not set(needed) <= set(ids):
            raise self._connection.error(f"gives layers {ids}, and this drafter needs {needed}")
        return ids

    def _check_logits(self, last_state: Tensor, reply: Any) -> None:
        """Our norm and head must make of its last state what it did. That fails for another model or layer."""
        try:
            top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            tokens = torch.tensor([int(token.removeprefix("token_id:")) for token in top])
            terms = self._head[tokens].float() * last_state
            logits = self._transform.select(tokens)(terms.sum(-1))
            offsets = logits - torch.tensor(list(top.values()))  # all the same, if the two agree
            spread = offsets.max() - offsets.min()
        except MALFORMED:
            raise self._connection.error(f"gives no log-probabilities of {self.source.label}'s tokens") from None
        magnitudes = logits.abs() + self._transform.scale * terms.norm(dim=-1)  # both sum and terms are rounded
        if spread > LOGIT_TOLERANCE * magnitudes.max():
            raise self._connection.error(
                f"runs another model than {self.source.label}, or the last of its layer ids is not {self.layers}"
            )


def _aborted(reply: Any) -> bool:
    """As when the server shuts down."""
    try:
        return reply["choices"][0]["finish_reason"] == "abort"
    except (LookupError, TypeError):
        return False


def layer_ids(taps: Sequence[int], layers: int) -> list[int]:
    """vLLM's last is the state before the final norm, from which the teacher's and any later tap are made here."""
    return sorted({*(min(tap, layers) for tap in taps), layers})


def serve_command(source: Source, settings: ServerSettings, taps: Sequence[int]) -> str:
    """For a POSIX shell. The ids stand in it once, so the folder's name stays true if they are edited."""
    ids, address = ",".join(map(str, layer_ids(taps, source.layers))), urlsplit(str(settings.url))
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ["$ids"]}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": "$folder"},
    }
    speculative_config = json.dumps(speculative).replace('"$ids"', "'$ids'")
    transfer_config = json.dumps(transfer).replace("$folder", "'\"$folder\"'")
    serve = shlex.join(["vllm", "serve", source.name, "--host", str(address.hostname)])
    return (
        f"ids={ids}; folder=$(mktemp -d)/layers-$ids; {serve} --port {address.port or 8000} "
        f"--speculative-config '{speculative_config}' --kv-transfer-config '{transfer_config}'"
    )


def check_servable(source: Source) -> None:
    """Refuse a target whose embedding, final norm or head would take loading the whole model."""
    if source.adapter:
        raise ForedraftError(f"{source.label} is an adapter: for train.server.url, merge it into its base")
    if not source.outer.plain:
        raise ForedraftError(f"{source.label} has a quantised embedding or head: set train.server.url=null")
    _final_norm(source)


def _final_norm(source: Source) -> nn.Module:
    if (norm := source.outer.final_norm()) is None:
        raise ForedraftError(f"{source.label} has no plain final norm for vLLM's states: set train.server.url=null")
    return norm
