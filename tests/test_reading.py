import bz2
import gzip
import json
import lzma
import sys
import tracemalloc
import zipfile
from collections import Counter
from itertools import islice
from random import Random

import pyarrow.parquet
import pytest

from foredraft.data import formats
from foredraft.data.reading import read_conversations
from foredraft.models.errors import ForedraftError

PROMPTS = ["NA", "007", "2024-01-02", '  Say "hé", then; stop\u2028 ']
CSV = 'NA\n007\n2024-01-02\n"  Say ""hé"", then; stop\u2028 "\n'


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(separator):
    return "".join(f"1{separator}{line}\n" for line in ["Prompt", *CSV.split("\n")[:-1]])


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read(source, dropped=None, **options):
    dropped = Counter() if dropped is None else dropped
    return list(read_conversations(str(source), key="eval", dropped=dropped, **options))


def texts(conversations):
    return [conversation.prompt[-1]["content"] for conversation in conversations]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Local files are read without `datasets`, and no test can reach the hub.
    monkeypatch.setitem(sys.modules, "datasets", None)

    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


JSONL = jsonl(*({"prompt": prompt} for prompt in PROMPTS))
FILES = {
    "rows.jsonl": JSONL,
    "UPPER [1].JSONL": JSONL.replace('"prompt"', '"PROMPT"'),
    "lone-column.jsonl": JSONL.replace('"prompt"', '"frage"'),
    "lines.json": JSONL,
    "array.json": json.dumps([{"question": prompt, "id": 1} for prompt in PROMPTS], indent=2),
    "wrapped.json": json.dumps({"version": 1, "prompts": PROMPTS}),
    "lines.txt": "\n\n".join(PROMPTS),
    "one-column.csv": "prompt\n" + CSV,
    "comma.csv": table(","),
    "semicolon.csv": "sep=;\nMy prompts;\n\n" + table(";") + ";\n",
    "padded.csv": table(", "),
    "tab.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("windows", [False, True])
def test_same_prompts_however_saved(write, name, windows):
    content = "\ufeff" + FILES[name].replace("\n", "\r\n") if windows else FILES[name]
    assert [found.messages for found in read(write(name, content))] == [[user(text)] for text in PROMPTS]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed(write, suffix, module):
    assert texts(read(write(f"p.jsonl.{suffix}", module.compress(JSONL.encode())))) == PROMPTS


def test_zip_is_a_folder(write):
    with zipfile.ZipFile("p.zip", "w") as archive:
        archive.writestr("in/b.txt", "two")
        archive.writestr("in/a.csv", "prompt\none")
        archive.writestr("__MACOSX/in/._a.csv", b"\xff")
    assert texts(read("p.zip")) == ["one", "two"]


def test_a_downloaded_data_set_has_longer_split_names_and_files_about_itself(write):
    for name in ("train_sft-00-of-01.txt", "train_gen-00-of-01.txt", "test_sft-00-of-01.txt"):
        write(f"set/data/{name}", name)
    write("set/dataset_infos.json", json.dumps({"default": {"splits": {}}}))
    assert texts(read("set", split="train_sft")) == ["train_sft-00-of-01.txt"]
    assert texts(read(write("state.json", '["named, so read"]'))) == ["named, so read"]


def test_folder_keeps_splits_apart(write):
    for name in ("train-0.txt", "train-1.txt", "test/0.txt", "Extra.txt", "README.md", ".hidden.txt"):
        write(f"set/{name}", name)
    dropped = Counter()
    assert texts(read("set", dropped)) == ["Extra.txt", "train-0.txt", "train-1.txt"]
    assert dropped == {"file of another format": 1, "file of another split": 1}
    assert texts(read("set", split="test")) == ["Extra.txt", "test/0.txt"]
    assert texts(read("set/test")) == ["test/0.txt"]
    with pytest.raises(ForedraftError, match=r"eval\.split to one of test, train"):
        read("set", split="dev")


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"task_id": "0", "prompt": "def f():\n", "canonical_solution": " pass"}, [user("def f():\n")]),
        ({"question": "q", "answer": 0}, [user("q"), assistant("0")]),
        ({"prompt": [user("q")], "completion": [assistant("a")]}, [user("q"), assistant("a")]),
        ({"turns": ["one", "two"]}, [user("one")]),
        ({"question": "q", "answer": "a"}, [user("q"), assistant("a")]),
        ({"instruction": "i", "input": "x", "output": "o", "text": "t"}, [user("i\n\nx"), assistant("o")]),
        ({"instruction": "i", "input": "", "system": "s"}, [{"role": "system", "content": "s"}, user("i")]),
        ({"prompt": "p", "messages": [user("q"), assistant("a")]}, [user("q"), assistant("a")]),
        ({"messages": json.dumps([user("q")])}, [user("q")]),
        ({"prompt": [user([{"type": "text", "text": "a "}, {"type": "text", "text": "b"}])]}, [user("a b")]),
        (
            {"Conversations": [{"From": "Human", "Value": "q"}, {"from": "gpt", "value": "a"}]},
            [user("q"), assistant("a")],
        ),
    ],
)
def test_layouts(write, row, messages):
    assert read(write("p.jsonl", jsonl(row)))[0].messages == messages


def test_prompt_category_and_origin(write):
    turns = [user("q"), assistant("a"), user("r"), assistant("b"), assistant("c")]
    (found,) = read(write("p.jsonl", "\n" + jsonl({"messages": turns, "category": "math"})))
    assert (found.prompt, found.messages) == (turns[:3], turns)
    assert (found.category, found.origin) == ("math", "p.jsonl, line 2")


def test_tool_calls_and_reasoning(write):
    function = {"name": "add", "arguments": {"a": 1}}
    call = {"type": "function", "function": function}
    tools = [{"type": "function", "function": {"name": "add"}}]
    quoted = {"id": "c", "function": {"name": "add", "arguments": '{"a": 1}'}}
    result = {"role": "tool", "content": "1", "tool_call_id": "c"}
    openai = [user("q"), assistant(None) | {"reasoning": "hm", "tool_calls": [quoted]}, result]
    sharegpt = [{"from": "human", "value": "q"}, {"from": "function_call", "value": json.dumps(function)}]
    rows = {"messages": openai, "tools": tools}, {"conversations": sharegpt, "tools": json.dumps(tools)}
    first, second = read(write("p.jsonl", jsonl(*rows)))
    asked = assistant("") | {"reasoning_content": "hm", "tool_calls": [call | {"id": "c"}]}
    assert first.messages == [user("q"), asked, result]
    assert second.messages == [user("q"), assistant("") | {"tool_calls": [call]}]
    assert first.tools == second.tools == tools


def test_parquet_adds_no_fields(write):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [{"type": "function", "function": {"name": "f", "arguments": {name: 1}}} for name in "ab"]
    chats = [[user("q"), assistant("") | {"tool_calls": [call]}] for call in calls]
    parquet.write_table(pyarrow.table({"messages": chats}), "p.parquet")
    found = [(conversation.origin, conversation.messages) for conversation in read("p.parquet")]
    assert found == [("p.parquet, row 1", chats[0]), ("p.parquet, row 2", chats[1])]
    with pytest.raises(ForedraftError, match=r"bad\.parquet: not a valid Parquet file"):
        read(write("bad.parquet", "prompt"))


def test_column_picks_the_prompt(write):
    assert texts(read(write("p.csv", "prompt;Ask\na;b, c\n"), column="ASK")) == ["b, c"]
    assert texts(read(write("p.jsonl", jsonl({"question": "a", "text": "b"})), column="text")) == ["b"]
    with pytest.raises(ForedraftError, match=r"line 1: no 'ask' column .* eval\.column"):
        read("p.jsonl", column="ask")


def test_drops_are_counted(write):
    image = {"messages": [user([{"type": "image_url", "image_url": {"url": "cat.png"}}])]}
    rows = {"prompt": " "}, {"prompt": None}, {"messages": [assistant("a")]}, image, {"prompt": "kept"}
    dropped = Counter()
    assert texts(read(write("p.jsonl", jsonl(*rows) + "\n"), dropped)) == ["kept"]
    assert dropped == {"empty prompt": 3, "content other than text": 1, "blank row": 1}


def test_rows_past_those_taken_are_not_read(write):
    rows = read_conversations(write("p.jsonl", JSONL + "{broken"), key="data", dropped=Counter())
    assert texts(islice(rows, 4)) == PROMPTS


@pytest.mark.parametrize("save", [json.dumps, lambda rows: json.dumps(rows, indent=2), lambda rows: jsonl(*rows)])
def test_json_is_read_through_a_window(write, monkeypatch, save):
    monkeypatch.setattr(formats, "MAX_LINE_CHARACTERS", 200)
    random, peaks = Random(0), []
    for count in 400, 4000:
        prompts = ["a" + "".join(random.choices('ab],"{ \n', k=random.randint(0, 60))) for _ in range(count)]
        name = write("rows.json", save([{"prompt": prompt} for prompt in prompts]))
        assert texts(read(name)) == prompts
        tracemalloc.start()
        assert sum(1 for _ in read_conversations(name, key="data", dropped=Counter())) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    broken = save([{"prompt": prompt} for prompt in prompts]) + "\n?"
    with pytest.raises(ForedraftError, match=f"line {len(broken.split(chr(10)))}: not valid JSON"):
        read(write("broken.json", broken))


BROKEN = {
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": \n', ", line 2: not valid JSON"),
    "array.jsonl": ('[\n"a"\n]', ", line 1: JSONL has one row a line"),
    "comma.json": ('[\n"a"\n"b"]', ", line 3: not valid JSON"),
    "cut.json": ('[\n"a",\n"b"', ", line 3: not valid JSON"),
    "two.json": ('["a"]\n["b"]', ", line 2: not valid JSON"),
    "huge.json": ('[\n"a",\n"' + "x" * 17_000_000 + '"]', ", line 3: the row has more than 1 MB"),
    "none.json": ("[ ]", ": no prompts"),
    "latin.txt": (b"a\ncaf\xe9", ", line 2: not UTF-8"),
    "latin.json": (b'[\n"caf\xe9"]', ", line 2: not UTF-8"),
    "half.jsonl": (r'{"prompt": "\ud83d"}', ", line 1: a \\u escape"),
    "both.jsonl": (jsonl({"question": "a", "text": "b"}), "'question' or 'text'; choose with eval.column"),
    "typo.jsonl": (jsonl({"prompt": "a"}, {"promt": "b"}), ", line 2: no prompt column among ['promt']"),
    "case.jsonl": (jsonl({"prompt": "a", "Prompt": "b"}), ", line 1: two fields have the same name"),
    "number.jsonl": (jsonl({"prompt": 7}), ", line 1: 'prompt' should be text, found 7"),
    "columns.json": (json.dumps({"prompt": ["a", "b"]}), ", row 1: 'prompt' should be a list of objects"),
    "role.jsonl": (jsonl({"messages": [{"role": "me", "content": "a"}]}), "the role 'me'"),
    "headless.csv": ("Why?\nHow?\n", ", line 1: no 'prompt' column"),
    "twice.csv": ("prompt,Prompt\na,b\n", ", line 1: two columns are named 'prompt'"),
    "ragged.csv": ('id,prompt\n1,"a\nb"\n2,c, d\n', ", line 4: the header has 2 cells and this row has 3"),
    "quote.csv": ('prompt\na\n"b\nc\n', ", line 3: a quote is not closed"),
    "long.csv": ("prompt\n" + "é" * 500_001, ", line 2: the row has more than 1 MB"),
    "huge.jsonl": ("x" * 9_000_000, ", line 1: the row has more than 1 MB"),
    "cut.txt.gz": (gzip.compress(b"prompt" * 99)[:-12], ": cannot be read"),
    "plain.zip": ("prompt", ": cannot be read"),
    "sheet.xlsx": ("prompt", ": expected a file ending in .jsonl"),
    "header.csv": ("prompt\n", ": no prompts"),
    "column.csv": ("id,prompt\n1,\n", ": no prompts in it (from eval.path). Dropped: 1 (empty prompt)"),
    **{f"empty.{suffix}": ("\n", ": no prompts") for suffix in ("jsonl", "json", "csv", "txt")},
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_are_named(write, name):
    content, expected = BROKEN[name]
    with pytest.raises(ForedraftError) as caught:
        read(write(name, content))
    message = str(caught.value)
    assert name in message and expected in message and "\n" not in message


@pytest.mark.parametrize("source", ["p.jsonl", "sets/P.CSV.gz", "./set", "/no/set", "~/no-set", "a/b/c", "json", ""])
def test_missing_path_fails_at_once(write, source):
    with pytest.raises(ForedraftError, match=r"data\.path=.*: no such file"):
        read_conversations(source, key="data", dropped=Counter())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real `datasets`, offline. It takes a local folder as it would a repository."""
    import datasets

    monkeypatch.chdir(tmp_path)
    settings = {"HF_HUB_OFFLINE": True, "HF_DATASETS_CACHE": tmp_path / "cache", "HF_UPDATE_DOWNLOAD_COUNTS": True}
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    folder = tmp_path / "owner" / "set-v1.5"
    (folder / "data").mkdir(parents=True)
    configs = [{"config_name": name, "data_files": [{"split": "test", "path": "data/*"}]} for name in ("c++", "en")]
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    return folder / "data"


def test_a_hub_data_set_is_streamed_without_decoding_its_images(hub):
    import datasets

    features = datasets.Features(question=datasets.Value("string"), images=datasets.List(datasets.Image()))
    row = {"question": "q", "images": [{"bytes": b"no image", "path": None}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row], features.arrow_schema), hub / "0.parquet")
    (found,) = read("owner/set-v1.5:c++", split="test")
    assert (found.messages, found.origin) == ([user("q")], "owner/set-v1.5:c++, row 1")
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    with pytest.raises(ForedraftError, match=r"eval\.split=train: Bad split.*'test'"):
        read("owner/set-v1.5:c++")
    with pytest.raises(ForedraftError, match=r"OWNER/NAME\[:SUBSET\].*Available: \['c\+\+', 'en'\]"):
        read("owner/set-v1.5:main")


def test_a_hub_data_set_gives_the_conversations_of_its_file(hub):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    other = {"role": "assistant", "tool_calls": [{"function": {"name": "g", "arguments": {"y": "NA"}}}]}
    (hub / "chat.jsonl").write_text(jsonl(*({"messages": [user("007"), turn]} for turn in (call, other))))
    streamed, local = read("owner/set-v1.5:en", split="test"), read(hub / "chat.jsonl")
    assert [each.messages for each in streamed] == [each.messages for each in local]


def test_a_stream_that_breaks_says_where(hub):
    (hub / "a.jsonl").write_text(jsonl({"prompt": "a"}))
    (hub / "b.jsonl").write_text("{broken")
    with pytest.raises(ForedraftError, match="reading failed after row 1: "):
        read("owner/set-v1.5:en", split="test")
