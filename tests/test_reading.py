import bz2
import csv
import gzip
import io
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

from foredraft.data.readers import file_types, lines
from foredraft.data.readers.sources import read_conversations
from foredraft.models.errors import ForedraftError

PROMPTS = ["NA", "007", "2024-01-02", '  Say "hé", then; stop\u2028 ']
CSV = 'NA\n007\n2024-01-02\n"  Say ""hé"", then; stop\u2028 "\n'


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(separator):
    return "".join(f"id{separator}{line}\n" for line in ["Prompt", *CSV.split("\n")[:-1]])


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
    "titled-column.csv": "My prompts\n\nprompt\n" + CSV,
    "commented-column.csv": "sep=,\n# Exported: Monday, by Al\nquestion\n" + CSV,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("windows", [False, True])
def test_same_prompts_however_saved(write, name, windows):
    content = "\ufeff" + FILES[name].replace("\n", "\r\n") if windows else FILES[name]
    assert [row.messages for row in read(write(name, content))] == [[user(text)] for text in PROMPTS]


def saved(rows, separator=","):
    """As Excel and pandas write a table."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "title",
    [
        "Prompts,,\n",
        "Prompts\n",
        ",Questions,\n",
        ",Text,\n,,\n",
        "Text,,\nExported,Monday,\n",
        "Query,,\nProblem,,\n",
        "By,Al,on,Monday\n\n",
        "# by,Al,on,Monday\n",
    ],
)
def test_a_title_is_not_the_header(write, title, separator):
    content = (title + "id,prompt,category\n1,Why?,chat\n2,question,math\n").replace(",", separator)
    dropped = Counter()
    rows = read(write("p.csv", content), dropped)
    assert [(row.messages, row.category) for row in rows] == [([user("Why?")], "chat"), ([user("question")], "math")]
    assert dropped == {"line above the header": title.count("\n")}


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.csv", "question\nWhy?\nquestion\n\ntext\nHow?", ["Why?", "question", "text", "How?"]),
        ("p.csv", "id,question\na,question\nb,Why?", ["question", "Why?"]),
        ("p.csv", ",prompt\n0,question\n1,Why?", ["question", "Why?"]),
        ("p.csv", "prompt,,\na,,\nb,note,\nc,,", ["a", "b", "c"]),
        ("p.csv", "prompt\nHello, you\nHi, there\nAdd 1,000", ["Hello, you", "Hi, there", "Add 1,000"]),
        ("p.csv", "id,prompt\n1,a\n\ufeffid,prompt\n2,b", ["a", "b"]),
        ("p.csv", "|id|prompt|\n|---|:---|\n|1|a|", ["a"]),
        ("p.csv", 'id\tprompt\n1\t"a\n2\tb"', ["a\n2\tb"]),
        ("p.tsv", 'id\tprompt\n1\tA 5" nail\n2\tSay "hi"', ['A 5" nail', 'Say "hi"']),
        ("p.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1\n"\n2\tb', ["def f():\n\treturn 1\n", "b"]),
        ("p.tsv", 'prompt\tid\n"a\nb"\t1', ["a\nb"]),
        ("p.txt", "Fix:\tx = 1\nquestion\n\tb\n\tc", ["Fix:\tx = 1", "question", "\tb", "\tc"]),
        ("p.txt", '{"a": 1}\nf(a,b)\ng(c,d)', ['{"a": 1}', "f(a,b)", "g(c,d)"]),
    ],
)
def test_cells_that_resemble_structure_are_read_as_written(write, name, content, prompts):
    assert texts(read(write(name, content))) == prompts


@pytest.mark.parametrize(
    ("content", "doubt", "column", "prompts"),
    [
        ("id,frage,kind\na,Why,question\nb,How,task", "line 2: .* a row of data", "frage", ["Why", "How"]),
        ("frage,kind\n\nWhy,question\n\nHow,task", "line 3: .* a row of data", "frage", ["Why", "How"]),
        ("frage\nWhy\nquestion\nHow", "line 3: .* a row of data", "frage", ["Why", "question", "How"]),
        ("My list\nprompt\nWhy", "line 2: .* a row of data", "prompt", ["Why"]),
        ("1,Why,question\n2,How,task", "line 1: .* a row of data", "question", ["task"]),
        ("Why?,question\nHow?,task", "line 1: .* a row of data", "question", ["task"]),
        ("Prompts\n\nquestion\nWhy", "line 1: .* a title above a header on line 3", "question", ["Why"]),
        ("Prompts\nid, prompt\n1, Why", "line 1: .* a title above a header on line 2", "prompt", ["Why"]),
        ("text,\nquestion,0\nWhy,1", "line 1: .* a title above a header on line 2", "text", ["question", "Why"]),
        ("Prompts,\nid,frage\n1,Why", "line 1: .* a title, since", "frage", ["Why"]),
        ("Prompts\nid;frage\n1;Why", "line 1: .* a title, since", "frage", ["Why"]),
    ],
)
def test_a_doubtful_header_is_refused_until_the_column_is_named(write, content, doubt, column, prompts):
    with pytest.raises(ForedraftError, match=rf"p\.csv, {doubt}.* set eval\.column="):
        read(write("p.csv", content))
    assert texts(read("p.csv", column=column)) == prompts


CHAT = [user('Say "hi",\nthen stop'), assistant("hi")]


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.parquet"])
@pytest.mark.parametrize(
    ("row", "column", "messages"),
    [
        ({"messages": json.dumps(CHAT)}, None, CHAT),
        ({"Prompt": json.dumps(CHAT, indent=1), "text": repr(CHAT)}, None, CHAT),
        ({"text": json.dumps(CHAT)}, None, CHAT),
        ({"chat": json.dumps(CHAT), "prompt": "other"}, "chat", CHAT),
        ({"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])}, None, CHAT),
        ({"instruction": "Shorten", "input": json.dumps(CHAT)}, None, [user(f"Shorten\n\n{json.dumps(CHAT)}")]),
        ({"prompt": f"{json.dumps(CHAT)} Valid?"}, None, [user(f"{json.dumps(CHAT)} Valid?")]),
        ({"prompt": '[{"name": "Al", "role": "cook"}]'}, None, [user('[{"name": "Al", "role": "cook"}]')]),
    ],
)
def test_a_cell_of_json_messages_is_a_conversation(write, name, row, column, messages):
    row = {"id": "1"} | row
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), name)
    else:
        write(name, saved([row, row.values()], "\t" if name.endswith(".tsv") else ","))
    assert [conversation.messages for conversation in read(name, column=column)] == [messages]


def test_a_line_of_json_messages_is_a_conversation(write):
    assert [row.messages for row in read(write("p.txt", f"a\n{json.dumps(CHAT)}"))] == [[user("a")], CHAT]


def test_files_about_the_data_are_not_prompts(write):
    about = ["README.txt", "docs/Read me_de.TXT", "LICENSE-DATA.txt", "licence.txt", "requirements.txt"]
    for name in about:
        write(f"set/{name}", "This data set holds prompts.")
    write("set/metadata.json", '{"labels": ["chat", "math"]}')
    with pytest.raises(ForedraftError, match=r"expected a file ending in .* which is about the data"):
        read("set")
    write("set/a.jsonl", jsonl("a"))
    write("set/license_questions.txt", "b")
    dropped = Counter()
    assert texts(read("set", dropped)) == ["a", "b"]
    assert dropped == {"file about the data": 6}
    assert texts(read("set/README.txt")) == ["This data set holds prompts."]


def test_loose_text_beside_splits_of_another_format_is_refused(write):
    write("set/train.jsonl", jsonl("a"))
    write("set/train-more.csv", "prompt\nb")
    write("set/labels.txt", "chat")
    with pytest.raises(ForedraftError, match=r"labels\.txt: may be notes.* put 'train' in its name"):
        read("set")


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
    (row,) = read(write("p.jsonl", "\n" + jsonl({"messages": turns, "category": "math"})))
    assert (row.prompt, row.messages) == (turns[:3], turns)
    assert (row.category, row.origin) == ("math", "p.jsonl, line 2")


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
    rows = [(conversation.origin, conversation.messages) for conversation in read("p.parquet")]
    assert rows == [("p.parquet, row 1", chats[0]), ("p.parquet, row 2", chats[1])]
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
    for module in file_types, lines:
        monkeypatch.setattr(module, "MAX_LINE_CHARACTERS", 200)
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
    "stray.tsv": ('id\tprompt\n1\t"a\n2\tb\n3\tc"\n4\td\n', ", line 2: a quote joins 3 lines"),
    "stray-first.tsv": ('prompt\tid\na\t1\n"b\t2\nc"\t3\n', ", line 3: a quote joins 2 lines"),
    "stray-lone.tsv": ('prompt\n"a\nb\nc"\n', ", line 2: a quote joins 3 lines"),
    "quoted.tsv": ('id\tprompt\n1\t"Hi," she said\n', ", line 2: a quote is not closed at the end of its cell"),
    "fenced.csv": ("```csv\nprompt\na\n```\n", ", line 2: 'prompt' may be a row of data"),
    "python.csv": (saved([["prompt"], [repr(CHAT)]]), "write them with json.dumps"),
    "object.csv": (saved([["prompt"], [json.dumps({"messages": CHAT})]]), "should be text, found {'messages'"),
    "cut-cell.csv": (saved([["prompt"], [json.dumps(CHAT)[:-9]]]), ", line 2: the messages"),
    "tabs.txt": ("1\tWhy?\n2\tHow?\n", ": tabs divide its lines into columns; name the file .tsv"),
    "titled.txt": ('Report\nid\tprompt\n1\t"a\nb\nc\nd"\n', ": tabs divide its lines"),
    "commas.txt": ("Report\nid,prompt\n1,a\n2,b\n", ": this is a table with a header; name the file .csv"),
    "rows.txt": (JSONL, ": this is JSON; name the file .json"),
    "array.txt": (json.dumps(PROMPTS, indent=1), ": this is JSON"),
    "zeros.txt": ("a\n" + "\0" * 4096, ", line 2: a NUL byte"),
    **{
        f"utf-16.{suffix}": ("prompt\na".encode("utf-16-le"), ", line 1: a NUL byte")
        for suffix in ("txt", "csv", "tsv", "jsonl", "json")
    },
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
    (conversation,) = read("owner/set-v1.5:c++", split="test")
    assert (conversation.messages, conversation.origin) == ([user("q")], "owner/set-v1.5:c++, row 1")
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
    assert [row.messages for row in streamed] == [row.messages for row in local]


def test_a_csv_on_the_hub_is_read_as_written(hub):
    rows = [["prompt", "answer"], ["NA", "007"], ["", "1"], [json.dumps(CHAT), ""]]
    (hub / "rows.csv").write_text(saved(rows))
    conversations = read("owner/set-v1.5:en", split="test")
    assert [row.messages for row in conversations] == [[user("NA"), assistant("007")], CHAT]


def test_a_stream_that_breaks_says_where(hub):
    (hub / "a.jsonl").write_text(jsonl({"prompt": "a"}))
    (hub / "b.jsonl").write_text("{broken")
    with pytest.raises(ForedraftError, match="reading failed after row 1: "):
        read("owner/set-v1.5:en", split="test")
