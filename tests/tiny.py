"""Tiny random targets, and helpers to run them."""

import json
from collections import Counter
from itertools import pairwise
from random import Random

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from foredraft.conf.schema import Config
from foredraft.data.settings import DataSettings
from foredraft.inference.loop import decode, finished
from foredraft.inference.messages import Request
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import SpeculatorWrapper
from foredraft.models.common.hardware import pick_device
from foredraft.models.drafter import Profile, drafter_class
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.models.source import Source
from foredraft.train.settings import TrainSettings

DEVICE = pick_device(None, "target.device")
LETTERS = "abcdefghijklmnopqrstuvwxyz "
TOKENS = ["<unk>", "<end>", "<user>", "<bot>", "<think>", *LETTERS]
TEMPLATE = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)
SIZES = {"vocab_size": len(TOKENS), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
SIZES |= {"eos_token_id": 1, "bos_token_id": None, "pad_token_id": None, "initializer_range": 0.08}
PROFILE = Profile(acceptance=0.6, miss=0.6, power=0.7, lookup_acceptance=0.2)


def randomize_gains(model):
    """Gains of one would hide a norm that is missing or applied twice."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
    return model


def make_target(folder, family="llama", seed=0, template=TEMPLATE, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes))
    model.model.embed_tokens.weight.data *= 6  # the last token then matters enough for a drafter to learn from
    model.lm_head.weight.data *= 3
    randomize_gains(model).save_pretrained(folder)
    save_tokenizer(folder, template)
    return Source(str(folder))


def save_tokenizer(folder, template=TEMPLATE):
    letters = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    letters.add_special_tokens(TOKENS[:5])
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", chat_template=template).save_pretrained(folder)


def make_drafter(source, vocabulary=None, **settings):
    settings = DrafterSettings(**settings)
    torch.manual_seed(1)
    kept = torch.tensor(vocabulary) if vocabulary else torch.arange(source.sizes.vocabulary)
    drafter = randomize_gains(drafter_class(settings.kind)(settings, source, kept))
    drafter.profile = PROFILE
    return drafter.to(DEVICE)


def texts(count, seed=0):
    random = Random(seed)
    return ["".join(random.choices(LETTERS[:-1], k=random.randint(3, 20))) for _ in range(count)]


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return str(path)


def requests(count, seed=0, longest=24, stops=frozenset()):
    random = Random(seed)
    prompts = [[2, 5, *random.choices(range(5, len(TOKENS)), k=random.randint(0, 20))] for _ in range(count)]
    return [Request(prompt, random.randint(1, longest), stops, random.getrandbits(31)) for prompt in prompts]


def config(source, out, prompts, **train):
    return Config(
        out=str(out),
        target=TargetSettings(name=source.name),
        drafter=DrafterSettings(vocabulary=28),
        data=DataSettings(path=prompts, max_new_tokens=24, batch_size=64, dtype="float32"),
        train=TrainSettings(
            **{"steps": 6, "batch_tokens": 256, "dtype": "float32", "learning_rate": 0.01, "head": True} | train
        ),
        decode=DecodeSettings("ssd", 5, dtype="float32", max_new_tokens=24),
    )


def verifier_for(source):
    return load_verifier(source, "float32", DEVICE, compile=False)


def reference(source):
    return AutoModelForCausalLM.from_pretrained(source.name, dtype=torch.float32).to(DEVICE)


def generated(model, request):
    prompt = torch.tensor([request.prompt], device=DEVICE)
    limits = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(request.stop_tokens) or None}
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0, **limits)
    return output[0, len(request.prompt) :].tolist()


def penalized(logits, request, answer):
    """One position's logits after the request's penalties, by their definition."""
    repetition, presence, frequency = request.penalties
    values = logits.tolist()
    for token in {*request.prompt, *answer}:
        values[token] = values[token] / repetition if values[token] > 0 else values[token] * repetition
    for token, count in Counter(answer).items():
        values[token] -= presence + frequency * count
    return torch.tensor(values, device=logits.device)


def only_node(guesses, profile, settings, node):
    """A user's fan-out rule, which spends the whole budget at one node."""
    scores = torch.full_like(guesses.log_probs, -torch.inf)
    scores[:, node] = guesses.log_probs[:, node]
    return scores


def node_scores(guesses, profile, settings):
    """A faulty fan-out rule, with one score a node."""
    return guesses.log_probs.sum(-1)


def hit_nodes(answers):
    """Of chains, the nodes at which the rounds before hits ended."""
    return {before.accepted for answer in answers for before, after in pairwise(answer.rounds) if after.hit}


class Ahead(SpeculatorWrapper):
    """ssd without a process. The verifier's answer comes after `patience()` steps of drafting ahead."""

    def __init__(self, speculator, patience=lambda: 10**9):
        super().__init__(speculator)
        self.patience = patience

    def propose(self, verdicts):
        drafts, steps = self.inner.propose(verdicts), iter(range(self.patience()))
        self.inner.speculate(lambda: next(steps, None) is None)
        return drafts


def run(verifier, speculator, batch, settings, fast_from=None, **ahead):
    if settings.mode == "ar":
        verifier.configure(settings)
        return finished(decode(batch, settings, verifier))
    verifier.configure(settings, *speculator.prepare(settings))
    speculator = Ahead(speculator, **ahead) if settings.mode == "ssd" else speculator
    return finished(decode(batch, settings, verifier, speculator, fast_from))
