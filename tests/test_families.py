"""Targets that run on transformers, held to its plain forward pass and to `generate`."""

import pytest
import tiny
import torch
import zoo
from transformers import Cache

from foredraft.inference.messages import Draft, Request
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import SpeculatorWrapper
from foredraft.inference.speculator.local import LocalSpeculator

ONE_AT_A_TIME = {"bloom", "glm_moe_dsa", "jamba", "llama4_text"}
RECURRENT = {"falcon_h1", "lfm2", "qwen3_5", "qwen3_5_text", "qwen3_next"}


class PartlyRight(SpeculatorWrapper):
    """A random drafter is always rejected. This puts 0 to 3 of the right tokens on the last path of its drafts."""

    def __init__(self, inner, requests, answers):
        super().__init__(inner)
        self.texts = [request.prompt + answer for request, answer in zip(requests, answers, strict=True)]
        self.lengths = [0] * len(requests)

    def propose(self, verdicts):
        drafts = []
        for verdict, draft in zip(verdicts, self.inner.propose(verdicts), strict=True):
            length = self.lengths[verdict.request] = self.lengths[verdict.request] + len(verdict.tokens)
            tokens, path = list(draft.tokens), [len(draft.tokens)]
            while draft.parents[path[0] - 1]:
                path.insert(0, draft.parents[path[0] - 1])
            for node, token in zip(path, self.texts[verdict.request][length:][: length % 4], strict=False):
                tokens[node - 1] = token
            drafts.append(Draft(tokens, draft.parents))
        return drafts


@pytest.mark.parametrize("family", [*zoo.TEXT, *zoo.WRAPPERS])
def test_a_family_gives_its_own_logits_taps_and_tokens(tmp_path, family):
    if family == "jamba" and not hasattr(Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot roll Mamba back")
    source, model = zoo.make(tmp_path, family)
    verifier = tiny.verifier_for(source)
    target = verifier.target
    assert target.path == ("transformers, one request at a time" if family in ONE_AT_A_TIME else "transformers")
    assert target.trees == (family not in ONE_AT_A_TIME | RECURRENT)

    target.chunk = 16
    text = torch.randint(32, (1, 20), device=tiny.DEVICE)
    verifier.configure(DecodeSettings(), taps=(0, 2, 3))
    state, taps = verifier.features(text[0].tolist())
    plain = model(text, output_hidden_states=True)
    teacher = source.logit_transform(state.cpu() @ source.head().T)
    torch.testing.assert_close(teacher, plain.logits[0].cpu(), atol=1e-4, rtol=1e-4)
    expected = torch.cat([plain.hidden_states[tap][0] for tap in (0, 2, 3)], dim=-1)
    torch.testing.assert_close(taps, expected, atol=1e-4, rtol=1e-4)

    # They share a prefix, the first leaves early, and the third joins late.
    batch = [Request([2, 5, 9, 11, 8, 7], 3), Request([2, 5, 30], 10), Request([2, 5, 6, 6, 20, 21, 22], 6)]
    answers = [tiny.generated(model, request) for request in batch]
    speculator = LocalSpeculator(tiny.make_drafter(source, taps=[1, 2, 4]))
    width = 2 if target.trees else 1
    for mode, drafts in ("ar", None), ("sd", PartlyRight(speculator, batch, answers)), ("ssd", speculator):
        settings = DecodeSettings(mode, k=3, width=width, budget=2, batch_size=2, copy=False)
        ours = tiny.run(verifier, drafts, batch, settings)
        assert [answer.tokens for answer in ours] == answers
        if mode == "sd":
            assert len({each.accepted for answer in ours for each in answer.rounds}) > 1
