"""The prompts that a target writes for itself when the user has none."""

import re
from collections import Counter
from random import Random
from typing import NamedTuple

from foredraft.data.answers.local import Answerer
from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.inference.messages import Request, request_seed
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_opening, encode_prompt, user_turn_ends
from foredraft.models.source import Source

WHOLE_SENTENCES = re.compile(r".*(?:[.!?](?=\s|$)|\n)", re.DOTALL)


class Kind(NamedTuple):
    """The target continues an opening. With `tasks` it writes a text to put in one; without, the user's turn."""

    share: int
    tokens: int
    openings: tuple[str, ...] = ("",)
    tasks: tuple[str, ...] = ()

    @property
    def cost(self) -> float:
        """About how many tokens the target writes for such a prompt, and then reads. A user's turn often ends early."""
        return self.tokens * (2.3 if self.tasks else 1.5)


# fmt: off
PROSE = (
    "Officials said on", "The company announced", "Police are", "The team won", "A new study", "Residents of",
    "The government has", "Researchers at the University of", "The town of", "Born in", "The film", "In 19", "In 20",
    "During the war,", "The river", "The species", "The album", "The court", "Last summer I", "Dear", "Hi everyone,",
    "When she", "He had never", "Our customers", "Patients with", "Prices of", "The software", "Many students",
)
PROSE_TASKS = (
    "Sum up this text in two sentences.\n\n{}",
    "{}\n\nGive a short summary of the above.",
    "What are the main points here?\n\n{}",
    "{}\n\nWrite a headline and a brief abstract for this.",
    "Put this in simpler words:\n\n{}",
    "Make the following more formal.\n\n{}",
    "Correct any mistakes and give me the whole text back:\n\n{}",
    "{}\n\nGoing by this passage, what happened, and who was involved?",
    "Read the text, then answer from it.\n\nText: {}\n\nQuestion: What is it about, and what facts does it give?",
    "List the names, places and numbers in this passage, and say what each is.\n\n{}",
)
FOREIGN = (
    "Die Stadt", "Am Montag hat", "Wir haben", "Nach Angaben der", "Le gouvernement a", "Il y a", "Nous avons",
    "El presidente de", "La ciudad de", "Los estudiantes", "Il governo ha", "A empresa não",
)
FOREIGN_TASKS = ("Put this into English:\n\n{}", "{}\n\nWhat does this say in English?", "I need a translation: {}")
MATHS = (
    "A farmer has", "Maria buys", "Tom earns $", "A school has", "A tank holds", "There are", "A bakery sells",
    "Each week, Sam", "A rectangle", "A bag contains", "If 3", "Solve for x:", "Work out the", "Find the sum of",
    "What is the probability that", "Solve this step by step. A",
)
PROGRAMMING = (
    "Implement a Python function to", "I need Python code that", "Write a Python class for", "Write a program that",
    "Given a list of integers,", "Given a string,", "Write a JavaScript function that", "Write a SQL query to",
    "In C++, write", "Write a Java method that", "Write a bash script that",
)
CODE = ("def", "def get_", "def is_", "def find_", "def sum_", "import math\n\ndef", "import os\n\ndef", "function")
CODE_TASKS = (
    "Finish this code:\n\n```\n{}\n```",
    "```\n{}\n```\n\nRewrite this more clearly, with comments.",
    "What does this code do?\n\n```\n{}\n```",
    "Find the bug and show the corrected code.\n\n```\n{}\n```",
)
# fmt: on

KINDS = (
    Kind(50, 48),
    Kind(11, 48, MATHS),
    Kind(8, 32, PROGRAMMING),
    Kind(5, 40, CODE, CODE_TASKS),
    Kind(4, 32, FOREIGN, FOREIGN_TASKS),
    Kind(11, 48, PROSE, PROSE_TASKS),
    Kind(11, 80, PROSE, PROSE_TASKS),
)


def kind_of(number: int, count: int) -> Kind:
    """Each kind has one stretch of the `count` prompts, so that a batch holds prompts of like length."""
    shares = [kind for kind in KINDS for _ in range(kind.share)]
    return shares[number * len(shares) // count]


def write_prompts(
    source: Source, target: Answerer, kinds: dict[int, Kind], seed: int, dropped: Counter[str]
) -> list[list[int]]:
    """One prompt for each number in `kinds`. A base model has no user's turn, and starts texts."""
    tokenizer, user_header, ends = source.tokenizer, encode_opening(source), user_turn_ends(source)
    requests, choices = [], []
    for number, kind in kinds.items():
        prompt_seed = request_seed(seed, "prompt", number)
        random = Random(prompt_seed)
        opening = random.choice(kind.openings)
        opening_tokens = tokenizer.encode(opening, add_special_tokens=False)
        start = tokenizer.encode(opening) if kind.tasks else user_header + opening_tokens
        requests.append(Request(start, min(kind.tokens, source.context // 4), ends, prompt_seed))
        choices.append((opening_tokens, random.choice(kind.tasks or ("{}",))))
    written = sorted(target.complete(requests, DecodeSettings(mode="ar", temperature=1.0, top_k=64)))
    evaluation_prompts = {text for texts in GENERAL_PROMPTS.values() for text in texts}
    prompts = []
    for (_, new_tokens), (opening_tokens, task) in zip(written, choices, strict=True):
        words = [token for token in new_tokens if token not in ends]
        text = tokenizer.decode(opening_tokens + words, skip_special_tokens=True).strip()
        cut_off = words == new_tokens
        if opening_tokens and cut_off and (sentences := WHOLE_SENTENCES.match(text)):
            text = sentences[0].rstrip()
        tokens = encode_prompt(source, task.format(text))
        if new_tokens and text and text not in evaluation_prompts and len(tokens) < source.context:
            prompts.append(tokens)
        else:
            dropped["empty, too long, or an evaluation prompt"] += 1
    return prompts
