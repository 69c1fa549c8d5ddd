"""The adapters for vLLM, driven as its model runners drive them. benchmarks/vllm_plugin.py runs a whole vLLM.

Where vLLM 0.36 is installed, these use its own classes. Elsewhere they use stand-ins.
"""

import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, count
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from test_service import SETTINGS, serve, stop  # noqa: F401

from foredraft.inference.vllm_plugin import entry_point, remote
from foredraft.models.errors import ForedraftError

REAL = bool(find_spec("vllm") and find_spec(entry_point.REGISTRY))
K, CHUNK = 3, 7
DECODE = replace(SETTINGS, k=K, budget=16, batch_size=3)
BATCH = [replace(request, max_new_tokens=14 + 3 * index) for index, request in enumerate(tiny.requests(3))]
ONE_RANK = SimpleNamespace(is_first_rank=True, broadcast=lambda tensor: tensor, broadcast_object=lambda value: value)


class StandInConfig:
    def __init__(self, spec):
        self.spec_config = spec

    @classmethod
    def configure(cls, spec):
        pass


@pytest.fixture
def plugin(monkeypatch):
    """Imports one of the adapters."""
    if not REAL:
        stand_in = SimpleNamespace(get_tp_group=None, SpeculatorConfig=StandInConfig, BaseSpeculator=object)
        for name in "vllm.distributed", entry_point.REGISTRY, "vllm.v1.worker.gpu.spec_decode.speculator":
            monkeypatch.setitem(sys.modules, name, stand_in)

    def load(name):
        module = import_module(f"foredraft.inference.vllm_plugin.{name}")
        monkeypatch.setattr(module, "get_tp_group", lambda: ONE_RANK, raising=False)
        return module

    return load


def options(service, **changes):
    return {"service": service.address, "service_timeout": 60, "fallback": "redraft"} | changes


def stand_in_config(source, given, caching=False):
    model = SimpleNamespace(model=source.name, max_model_len=128, hf_config=SimpleNamespace())
    return SimpleNamespace(
        model_config=model,
        speculative_config=SimpleNamespace(
            num_speculative_tokens=K, speculator_options=given, target_model_config=model
        ),
        additional_config={"foredraft": given},
        scheduler_config=SimpleNamespace(max_num_seqs=4),
        cache_config=SimpleNamespace(enable_prefix_caching=caching),
    )


def make_speculator(plugin, source, given, caching=False):
    """With the layers whose states vLLM would then hand over."""
    speculator = plugin("speculator")
    if not REAL:
        config, method = stand_in_config(source, given, caching), plugin("config").Config
        method.configure(spec := config.speculative_config)
        layers = spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
        return speculator.Speculator(config, tiny.DEVICE), layers if method(spec).uses_aux_hidden_states else []

    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.spec_decode import init_speculator
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

    entry_point.register()  # as vLLM does, if Foredraft is installed
    method = {"method": "foredraft", "num_speculative_tokens": K, "speculator_options": given}
    limits = {"max_model_len": 128, "max_num_seqs": 4, "enable_prefix_caching": caching}
    arguments = EngineArgs(source.name, dtype="float32", speculative_config=method, **limits)
    # No kernel of vLLM's runs here, so a CPU needs no Triton.
    with mock.patch.object(current_platform, "check_and_update_config"):
        config = arguments.create_engine_config()
    spec = config.speculative_config
    assert not hasattr(config.model_config.hf_config, "foredraft_taps")
    layers = get_eagle3_aux_layers_from_config(spec) if spec.uses_aux_hidden_states else []
    return init_speculator(config, tiny.DEVICE, None), list(layers)


class Row:
    """A request in vLLM, whose answer is known."""

    def __init__(self, answer):
        self.slot, self.name = answer.index, f"request {answer.index}"
        self.prompt, self.text = answer.request.prompt, answer.text_tokens
        self.computed = 0
        self.drafts = []

    @property
    def done(self):
        return self.computed >= len(self.text) - 1

    def step(self):
        """The step's input tokens, how many tokens it samples, and how many it rejects."""
        start = self.computed
        if start < len(self.prompt):
            self.computed = min(start + CHUNK, len(self.prompt))
            return self.prompt[start : self.computed], int(self.computed == len(self.prompt)), 0
        draft, ahead = self.drafts[-1], self.text[start + 1 : -1]
        accepted = next(n for n in count() if n == len(draft) or draft[: n + 1] != ahead[: n + 1])
        self.computed += accepted + 1
        return [self.text[start], *draft], accepted + 1, len(draft) - accepted


def run(answers, propose, waits=lambda step, row: False):
    """Each request's drafts. The rows change places at every step."""
    rows = running = [Row(answer) for answer in answers]
    for step in count():
        if not (running := [row for row in reversed(running) if not row.done]):
            return [row.drafts[:-1] for row in rows]
        if scheduled := [row for row in running if not waits(step, row)]:
            steps = [row.step() for row in scheduled]
            for row, (_, sampled, _), draft in zip(scheduled, steps, propose(scheduled, steps), strict=True):
                row.drafts += [draft] * bool(sampled)


def through_proposer(proposer):
    def propose(rows, steps):
        tokens, lengths = np.zeros((4, 128), np.int32), np.zeros(4, np.int32)
        sampled = []
        for index, (row, (_, new, _)) in enumerate(zip(rows, steps, strict=True)):
            lengths[index] = length = max(row.computed + 1, len(row.prompt)) if new else len(row.prompt)
            tokens[index, :length] = row.text[:length]
            sampled.append(row.text[length - new : length])
        return proposer.propose(sampled, lengths, tokens, slot_mappings=None)

    return propose


def input_batch(rows, inputs):
    fields = {
        "req_ids": [row.name for row in rows],
        "num_reqs": len(rows),
        "num_tokens": sum(map(len, inputs)),
        "idx_mapping": torch.tensor([row.slot for row in rows]),
        "query_start_loc": torch.tensor([0, *accumulate(map(len, inputs))]),
        "input_ids": torch.tensor([token for tokens in inputs for token in tokens] + [0]),  # padded, as for a graph
    }
    if not REAL:
        return SimpleNamespace(**fields)
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

    return replace(InputBatch.make_dummy(1, 1, InputBuffers(4, 64, torch.device("cpu"))), **fields)


def through_speculator(speculator, layers, verifier, answers):
    verifier.configure(DECODE, tuple(layers))
    states = [torch.cat(verifier.features(answer.text_tokens)[::-1], dim=1) for answer in answers]
    for row in map(Row, answers):
        request = SimpleNamespace(req_id=row.name, prefill_token_ids=row.prompt, num_computed_tokens=0)
        speculator.add_request(row.slot, request)

    def propose(rows, steps):
        inputs, sampled, rejected = zip(*steps, strict=True)
        pieces, bonus = [], torch.zeros(4, 1, dtype=torch.long)
        for row, tokens, wrong in zip(rows, inputs, rejected, strict=True):
            settled = states[row.slot][row.computed - len(tokens) + wrong : row.computed]
            pieces += [settled, settled.new_full((wrong, settled.shape[1]), torch.nan)]
            bonus[row.slot] = row.text[row.computed]
        *aux, last = torch.cat([*pieces, pieces[0][:1]]).split(verifier.target.sizes.hidden, dim=1)
        arguments = input_batch(rows, inputs), {}, {}, last, aux or None, *map(torch.tensor, (sampled, rejected)), bonus
        assert speculator.propose(*arguments, None, None, None, dummy_run=True).eq(-1).all()
        drafts = speculator.propose(*arguments, None, None, None, num_speculative_tokens=K, mm_inputs=None)
        speculator.on_requests_finished({row.name for row in rows if row.done})
        return [[token for token in draft if token != -1] for draft in drafts.tolist()]

    return propose


@pytest.fixture
def start(plugin, serve, source, verifier, speculators):  # noqa: F811
    """Gives the service, the adapter's client, its `propose`, and the answers of our own ssd."""

    def started(adapter, kind, batch=BATCH, **changes):
        service, answers = serve(kind, shrink=False), tiny.run(verifier, speculators[kind], batch, DECODE)
        if adapter == "proposer":
            proposer = plugin("proposer").Proposer(stand_in_config(source, options(service, **changes)))
            return service, proposer.remote.client, through_proposer(proposer), answers
        speculator, layers = make_speculator(plugin, source, options(service, **changes))
        return service, speculator.remote.client, through_speculator(speculator, layers, verifier, answers), answers

    return started


def rounds(service, hit):
    return service.monitor.rounds[hit]._value.get()


@pytest.mark.parametrize(
    ("adapter", "kind"), [("proposer", "lm"), ("speculator", "lm"), ("speculator", "eagle3"), ("speculator", "mtp")]
)
def test_vllm_gets_the_drafts_of_our_own_ssd(start, adapter, kind):
    service, client, propose, answers = start(adapter, kind, [*BATCH[:2], BATCH[0]])
    assert run(answers, propose) == [[each.draft for each in answer.rounds] for answer in answers]
    assert rounds(service, True) and rounds(service, None) == len(answers) and not client.lost


@pytest.mark.parametrize(("adapter", "kind"), [("proposer", "lm"), ("speculator", "eagle3")])
def test_requests_may_wait_outnumber_the_rows_and_outlast_the_service(start, adapter, kind, monkeypatch):
    service, client, propose, answers = start(adapter, kind, batch_size=2)
    lost_before_the_stop = []

    def waits(step, row):
        monkeypatch.setattr(remote, "IDLE", 0 if step == 5 else 60)
        if step == 8 and not service.stopping:
            lost_before_the_stop.append(client.lost)
            stop(service)
        return step == 4 and row.slot == 1

    drafts = run(answers, propose, waits)
    assert lost_before_the_stop == [0] and client.lost and rounds(service, None) > len(answers)
    assert all(any(each) for each in drafts[:2]) and drafts[-1][-1] == []


def test_a_wrong_setup_is_refused(plugin, serve, source):  # noqa: F811
    service = serve()
    with pytest.raises(ForedraftError, match="reads other taps"):
        plugin("proposer").Proposer(stand_in_config(source, options(service)))
    with pytest.raises(ForedraftError, match="=width must be one of service, "):
        make_speculator(plugin, source, options(service, width=2))
    with pytest.raises(ForedraftError, match="--no-enable-prefix-caching"):
        make_speculator(plugin, source, options(service), caching=True)
    stop(service)
    with pytest.raises(ForedraftError, match="start `foredraft serve` before vLLM"):
        make_speculator(plugin, source, options(service))


def test_the_entry_point_imports_nothing():
    code = f"import sys, {entry_point.__name__} as e; e.register(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "vllm", "zmq"} & set(modules)
