import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from foredraft import stages
from foredraft.data.answers.local import LocalTarget
from foredraft.data.corpus import Corpus, Sample, shard_path, write_shard
from foredraft.data.progress import DataProgress
from foredraft.data.prompts import self_written
from foredraft.data.settings import Part
from foredraft.data.stage import DataStage
from foredraft.inference.messages import Request
from foredraft.inference.runtime import kv_cache
from foredraft.models.chat.prompts import encode_opening, encode_prompt
from foredraft.models.common.files import read_json, write_json
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint


def samples(config):
    corpus = Corpus.open(stages.data(config))
    return [corpus[index] for index in range(len(corpus))]


def test_answers_are_the_ids_that_the_target_produced(source, prompts, tmp_path):
    model, stored = tiny.reference(source), samples(tiny.config(source, tmp_path, prompts))
    assert len(stored) > 15 and all(prompt[0] == 2 and prompt[-2:] == [1, 3] for prompt, _ in stored)
    assert [answer for _, answer in stored] == [
        tiny.generated(model, Request(p, 24, source.stop_tokens)) for p, _ in stored
    ]
    assert any(3 in answer or 2 in answer for _, answer in stored), "no answer quotes a header, so the test is too easy"


def test_the_answer_starts_where_generation_did_whatever_the_template(tmp_path):
    """This template drops earlier reasoning and opens a new one, so a finished chat would render differently."""
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('<think>')[-1]").replace(
        "%}<bot>{%", "%}<bot><think>{%"
    )
    source = tiny.make_target(tmp_path / "target", template=template)
    chat = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b<think>c"}, '
    rows = [
        chat + f'{{"role": "user", "content": "{last}"}}, {{"role": "assistant", "content": "z"}}]}}\n'
        for last in ("d<bot>", "e", "f")
    ]
    (tmp_path / "chats.jsonl").write_text("".join(rows))
    stored = samples(tiny.config(source, tmp_path, str(tmp_path / "chats.jsonl")))
    assert "<user>a<end><bot>c<end><user>d<bot><end><bot><think>" in [
        source.tokenizer.decode(prompt) for prompt, _ in stored
    ]


def test_a_base_model_continues_plain_text(tmp_path):
    source = tiny.make_target(tmp_path / "target", template=None, eos_token_id=0)
    assert (encode_prompt(source, "ab"), encode_opening(source)) == ([5, 6], [0])
    config = tiny.config(source, tmp_path, None)
    assert len(samples(replace(config, data=replace(config.data, limit=12)))) > 5


def test_a_stopped_stage_goes_on_to_the_same_prompts_and_answers(source, tmp_path):
    config = tiny.config(source, tmp_path, None)
    config.data = replace(config.data, limit=20, batch_size=8, temperature=0.8)
    whole, folder = samples(config), tmp_path / "data"
    assert encode_opening(source) == [2] and len(whole) > 10
    written = shard_path(folder, 0).stat().st_mtime_ns
    shard_path(folder, 1).rename(folder / ".shard-000001.safetensors.partial")
    (folder / "summary.json").unlink()
    assert samples(config) == whole
    assert shard_path(folder, 0).stat().st_mtime_ns == written


def test_a_repeated_prompt_is_counted_and_never_in_both_splits(tmp_path):
    for shard in range(2):
        counts = {"dropped": Counter(), "cut": Counter()}
        write_shard(
            shard_path(tmp_path, shard), [Sample([n], [shard, 0]) for n in range(10 * shard, 10 * shard + 30)], counts
        )
    corpus = Corpus(tmp_path, 2)
    training, validation = ({corpus[index].prompt[0] for index in part} for part in corpus.split(64)[:2])
    assert (len(training), len(validation), training | validation) == (36, 4, set(range(40)))
    assert corpus.dropped == {"repeats an earlier prompt": 20}
    counts = Counter(token for index in corpus.split(64)[0] for token in corpus[index].answer)
    assert corpus.token_counts(corpus.split(64)[0], 3).tolist() == [counts[0], counts[1], 0]


def test_if_every_answer_is_empty_the_stage_stops(tmp_path, prompts):
    source = tiny.make_target(tmp_path / "target", eos_token_id=list(range(32)))
    with pytest.raises(ForedraftError, match=r"0 usable prompts.*20 \(the answer leaves nothing"):
        stages.data(tiny.config(source, tmp_path, prompts))


def test_a_prompt_is_never_cut_and_only_a_file_of_nothing_else_is_refused(source, tmp_path, caplog):
    path = tiny.write_prompts(tmp_path / "long.jsonl", ["fine", "a" * 600, "good"])
    stage = DataStage(source, tiny.config(source, tmp_path, path).data, 0, tmp_path)
    assert (stage.survey.counts.total, stage.survey.drops.counts) == (2, {"the prompt fills the target's context": 1})
    assert "long.jsonl, line 2 has 603 tokens" in caplog.text
    tiny.write_prompts(tmp_path / "long.jsonl", ["a" * 600])
    with pytest.raises(ForedraftError, match=r"long\.jsonl, line 1 has 603 tokens.*limit of 512"):
        stages.data(tiny.config(source, tmp_path / "out", path))
    assert not (tmp_path / "out").exists()


def test_finished_answers_are_reused_only_for_the_same_prompts_and_settings(source, tmp_path):
    config = tiny.config(source, tmp_path, tiny.write_prompts(tmp_path / "a.jsonl", tiny.texts(5)))
    written = shard_path(stages.data(config), 0).stat().st_mtime_ns
    config.data.path = str(Path(config.data.path).rename(tmp_path / "moved.jsonl"))
    stages.data(config)
    with pytest.raises(ForedraftError, match=r"data\.max_new_tokens=24, not 8"):
        stages.data(replace(config, data=replace(config.data, max_new_tokens=8)))
    tiny.write_prompts(tmp_path / "moved.jsonl", tiny.texts(5, seed=1))
    with pytest.raises(ForedraftError, match=r"data\.path"):
        stages.data(config)
    assert shard_path(tmp_path / "data", 0).stat().st_mtime_ns == written


def test_the_template_gets_its_arguments_and_a_fixed_date(tmp_path, prompts):
    template = "{{ 'a' * (strftime_now('%d') | int) }}" + tiny.TEMPLATE + "{{ '<think>' if think }}"
    config = tiny.config(tiny.make_target(tmp_path / "target", template=template), tmp_path, prompts, steps=1)
    config.target.template = {"think": True}
    assert all(prompt[:2] == [5, 2] and prompt[-1] == 4 for prompt, _ in samples(config))
    assert encode_prompt(Checkpoint(str(stages.train(config))).target, "b") == [5, 2, 6, 1, 3, 4]
    config.target.template = {}
    with pytest.raises(ForedraftError, match=r"target\.template"):
        stages.data(config)


def test_a_stage_that_saved_nothing_takes_new_settings_and_runs_can_share_answers(
    source, prompts, tmp_path, monkeypatch
):
    config = tiny.config(source, tmp_path / "first", prompts, steps=1)
    config.data.folder = str(tmp_path / "answers")
    with monkeypatch.context() as patch, pytest.raises(ForedraftError, match="lower batch_size"):
        patch.setattr(kv_cache, "free_memory", lambda _: 0)
        stages.data(config)
    config.data.batch_size = 4
    stages.train(config)
    monkeypatch.delattr(DataStage, "write_shards")
    assert (stages.train(replace(config, out=str(tmp_path / "second"), seed=1)) / "model.safetensors").exists()


def test_other_stop_tokens_are_another_target(tmp_path, prompts):
    stages.data(tiny.config(tiny.make_target(tmp_path / "one"), tmp_path, prompts))
    with pytest.raises(ForedraftError, match="stop tokens"):
        stages.data(tiny.config(tiny.make_target(tmp_path / "two", eos_token_id=4), tmp_path, prompts))


def test_own_prompts_are_of_every_kind_and_tasks_hold_the_targets_text(source, verifier):
    kinds = {number: self_written.kind_of(number, 100) for number in range(100)}
    assert Counter(kinds.values()) == {kind: kind.share for kind in self_written.KINDS}
    kind = self_written.Kind(1, 12, ("once ",), ("sum up {} briefly",))
    written = self_written.write_prompts(source, LocalTarget(verifier, 8), dict.fromkeys(range(8), kind), 0, Counter())
    texts = {source.tokenizer.decode(prompt) for prompt in written}
    assert len(texts) > 5 and all(t.startswith("<user>sum up once") and t.endswith(" briefly<end><bot>") for t in texts)


def test_the_files_answers_stay_whole_unless_a_limit_is_given_or_stored(source, prompts, tmp_path):
    rows = [{"prompt": letter, "response": letter * length} for letter, length in (("a", 200), ("b", 600))]
    (tmp_path / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def answers(out, limit):
        config = tiny.config(source, tmp_path / out, None)
        mix = [Part(str(tmp_path / "long.jsonl"), answers="file"), Part(prompts)]
        config.data = replace(config.data, mix=mix, max_new_tokens=limit)
        return [answer for _, answer in samples(config)]

    whole, to_the_context, *from_target = answers("whole", None)
    assert (len(whole), whole[-1], len(to_the_context)) == (201, 1, 512 - 4)
    cut = answers("cut", 128)
    assert [len(answer) for answer in cut[:2]] == [128, 128] and cut[2:] == from_target
    assert answers("cut", None) == cut  # as a folder of release 0.3.0 has them
    with pytest.raises(ForedraftError, match=r"data\.max_new_tokens=None, not 128"):
        answers("whole", 128)


@pytest.mark.parametrize("fault", ["other texts", "no file", "release 0.1.0"])
def test_stored_samples_are_trained_on_as_they_are(source, tmp_path, fault):
    path, folder = tmp_path / "a.jsonl", tmp_path / "first/data"
    config = tiny.config(source, tmp_path / "first", tiny.write_prompts(path, tiny.texts(20)), steps=1)
    config.data.states_gb = 0
    digest = Checkpoint(str(stages.train(config))).digest
    if fault == "other texts":
        tiny.write_prompts(path, tiny.texts(20, seed=1))
    elif fault == "no file":
        path.unlink()
    else:  # it hashed tokens
        stamp = read_json(folder / "settings.json")
        del stamp["data.path (texts)"], stamp["data.answers"]
        write_json(folder / "settings.json", stamp | {"data.path (prompts)": "0123456789ab"})
    with pytest.raises(ForedraftError, match=f"as they are, set data.path={folder}$"):
        stages.train(config)
    config.data = replace(config.data, path=str(folder), max_new_tokens=None)
    assert Checkpoint(str(stages.train(replace(config, out=str(tmp_path / "second"))))).digest == digest
    assert not (tmp_path / "second/data").exists()


def test_stored_samples_must_be_finished_and_of_this_target(source, prompts, tmp_path):
    folder = stages.data(tiny.config(source, tmp_path / "first", prompts))
    config = tiny.config(source, tmp_path / "second", str(folder))
    other = tiny.make_target(tmp_path / "other", seed=1)
    for changes, message in [
        ({"target": replace(config.target, name=other.name)}, r"made with target\.name \(weights\)"),
        ({"data": replace(config.data, limit=10)}, r"data\.limit=10 must be null or in \[20\]"),
        ({"data": replace(config.data, path=None, mix=[Part(str(folder)), Part()])}, "without a mix"),
    ]:
        with pytest.raises(ForedraftError, match=message):
            stages.train(replace(config, **changes))
    (folder / "summary.json").unlink()
    with pytest.raises(ForedraftError, match="is not finished"):
        stages.train(config)


def test_progress_moves_before_the_first_answer_and_ends_whole(source, tmp_path, monkeypatch):
    shown, show = [], DataProgress._show

    def watched(progress, fraction):
        show(progress, fraction)
        shown.append((progress.bar.n, progress.answered, progress.bar.total))

    monkeypatch.setattr(DataProgress, "_show", watched)
    config = tiny.config(source, tmp_path, None)
    config.data.limit, config.data.batch_size = 40, 20
    stages.data(config)
    assert len({done for done, answered, _ in shown if not answered}) > 10  # while the target writes its prompts
    assert shown == sorted(shown) and shown[-1] == (shown[0][2], 40, shown[0][2])
