"""`tokenize` and `chat` against transformers, with real tokenizers and the chat templates of real models."""

import datetime
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import trl
from transformers import AutoTokenizer

from batchwell import ConfigError, Loader, SampleError
from batchwell_workers.formats.text.chat_template import ChatTemplate
from batchwell_workers.formats.text.turns import TurnFinder
from integration.hub import BERT, CHAT, GPT2, OFFLINE, T5, folder_of
from support.documents import joined, write_lines
from support.inline import Inline

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = [
    "Hello, world!",
    "  Two  spaces,\ttabs\nand 1234567 digits. ",
    "Grüße, 你好, 🙂 and ﬁ",
    "ends with its token<|endoftext|>",
    "long " * 3000,
    "",
]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo", "n": 1}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "looks it up", "parameters": SCHEMA}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **others):
    return {"role": "assistant", "content": text, **others}


CHATS = [
    [user("What is 12 + 30?"), assistant("42")],
    [{"role": "system", "content": "Be brief."}, user("Hi"), assistant(" Hi 🙂 "), user("Hi"), assistant("Hi\n")],
    [assistant("How can I help?"), user("Say <|im_end|>"), assistant("<|im_end|> there"), user("Thanks")],
]


def stream_of(tmp_path, rows, op, name=GPT2, stream=None, **keys):
    place = str(folder_of(name)) if "/" in name and name[0] != "/" else name
    return Inline(None, write_lines(tmp_path / "a.jsonl", rows), [{"op": op, "tokenizer": place, **keys}], stream)


def labelled(tokenizer, labels):
    """Return the stretches of a sample that the loss is on, as text."""
    marks = "".join("-" if label == -100 else "x" for label in labels)
    return [tokenizer.decode(labels[slice(*found.span())]) for found in re.finditer("x+", marks)]


@pytest.mark.parametrize(("name", "eos"), [(GPT2, True), (BERT, "[SEP]"), (BERT, False), (T5, True), (CHAT, True)])
def test_an_epoch_holds_what_the_tokenizer_gives(tmp_path, name, eos):
    tokenizer = AutoTokenizer.from_pretrained(folder_of(name))
    end = [] if not eos else [tokenizer.convert_tokens_to_ids(tokenizer.eos_token if eos is True else eos)]
    expected = [ids if ids[-1:] == end else ids + end for ids in tokenizer(TEXTS)["input_ids"]]
    rows = [{"text": text} for text in TEXTS]
    assert stream_of(tmp_path, rows, "tokenize", name, eos=eos).lists()["input_ids"] == expected
    packed = stream_of(tmp_path, rows, "tokenize", name, {"pack": {"length": 100}}, eos=eos)
    assert joined(packed.frame()) == dict(enumerate(expected))
    assert "field 'text' is empty in 1 sample, first in sample id 5 (a.jsonl, line 6)" in packed.notes
    assert "drops the fields" not in packed.notes


def test_a_name_a_folder_and_a_file_are_one_tokenizer_whose_content_counts(serve, tmp_path, monkeypatch):
    copy = shutil.copytree(folder_of(GPT2), tmp_path / "copy")
    rows = [{"text": "long " * 50}]
    expected = stream_of(tmp_path, rows, "tokenize")
    monkeypatch.delenv("SSL_CERT_FILE")  # the hub's client refuses an empty one, even offline
    by_name = {"source": {"path": "a.jsonl"}, "ops": [{"op": "tokenize", "tokenizer": GPT2}]}
    with Loader(serve({"test": by_name}, env=OFFLINE).url) as loader:
        assert loader.state_dict()["fingerprint"] == expected.fingerprint
    saved = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    saved.enable_truncation(8), saved.enable_padding(length=99), saved.save(str(copy / "tokenizer.json"))
    for place in (copy, copy / "tokenizer.json"):
        stream = stream_of(tmp_path, rows, "tokenize", str(place))
        assert (stream.fingerprint, stream.lists()) == (expected.fingerprint, expected.lists())
    saved.normalizer = tokenizers.normalizers.Replace("rare word", "other")
    saved.save(str(copy / "tokenizer.json"))
    assert stream_of(tmp_path, rows, "tokenize", str(copy / "tokenizer.json")).fingerprint != expected.fingerprint


@pytest.mark.parametrize(
    ("name", "eos", "prompt", "text", "learnt"),
    [
        (GPT2, True, "Q: why?\nA:", " because", " because<|endoftext|>"),
        (GPT2, True, "A: ", "because it is", " it is<|endoftext|>"),  # " because" starts inside the prompt
        (GPT2, True, "", "all", "all<|endoftext|>"),
        (BERT, "[SEP]", "why ", "because", "because [SEP]"),
        (T5, True, "why", "", "</s>"),
    ],
)
def test_a_prompt_is_left_out_of_the_labels(tmp_path, name, eos, prompt, text, learnt):
    sample = stream_of(tmp_path, [{"q": prompt, "text": text}], "tokenize", name, prompt="q", eos=eos).lists()
    tokenizer = AutoTokenizer.from_pretrained(folder_of(name))
    assert sample["input_ids"][0][: len(tokenizer(prompt + text).input_ids)] == tokenizer(prompt + text).input_ids
    assert labelled(tokenizer, sample["labels"][0]) == [learnt]


def test_chat_equals_apply_chat_template_and_learns_only_the_assistants_turns(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder_of(CHAT))
    rows = [{"messages": messages} for messages in CHATS]
    batch = stream_of(tmp_path, rows, "chat", CHAT).lists()
    assert batch["input_ids"] == tokenizer.apply_chat_template(CHATS)["input_ids"]
    for messages, labels in zip(CHATS, batch["labels"], strict=True):
        turns = [message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant"]
        assert labelled(tokenizer, labels) == turns
    everything = stream_of(tmp_path, rows, "chat", CHAT, loss="all").lists()
    assert everything["labels"] == batch["input_ids"]
    packed = stream_of(tmp_path, rows, "chat", CHAT, {"pack": {"length": 128, "method": "fit"}}).frame()
    assert joined(packed, "labels") == dict(enumerate(batch["labels"]))


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_tools_template_arguments_and_the_date(tmp_path, format):
    template = (Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja").read_text()
    (tmp_path / "t.jinja").write_text("{{ greeting }} {{ strftime_now('%d %b %Y') }}" + template, newline="\r\n")
    messages = [user("Weather?"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "4"}, assistant("Cold")]
    rows = [{"messages": messages, "tools": TOOLS}, {"messages": CHATS[0], "tools": None}]
    path = write_lines(tmp_path / "a.jsonl", rows)
    if format == "parquet":
        table = pa.Table.from_pylist([row | {"tools": json.dumps(row["tools"])} for row in rows])
        pq.write_table(table, path := tmp_path / "a.parquet")
    op = {"op": "chat", "tokenizer": str(folder_of(CHAT)), "template": str(tmp_path / "t.jinja")}
    tokenizer = AutoTokenizer.from_pretrained(folder_of(CHAT))
    for keys, start in (
        ({}, " 01 Jan 2025"),
        ({"date": "2024-07-26", "template_args": {"greeting": "Hi"}}, "Hi 26 Jul 2024"),
    ):
        expected = [
            tokenizer.apply_chat_template(r["messages"], r["tools"], chat_template=start + template) for r in rows
        ]
        batch = Inline(None, path, [op | keys]).lists()
        assert batch["input_ids"] == [each["input_ids"] for each in expected]
    assert labelled(tokenizer, batch["labels"][0]) == [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "n": 1}}\n</tool_call><|im_end|>',
        "Cold<|im_end|>",
    ]


def test_turns_are_located_in_the_templates_of_real_models():
    conversations = [
        [
            {"role": "system", "content": "ASKED"},
            user("ASKED"),
            assistant("one said"),
            user("ASKED"),
            assistant("two said"),
        ],
        [
            user("ASKED"),
            assistant("one said", reasoning_content="hm"),
            user("ASKED"),
            assistant("two said"),
            user("ASKED"),
        ],
        [user("ASKED"), assistant("<think>\nhm\n</think>\n\none said"), user("ASKED"), assistant("two said")],
    ]
    files = [
        path for path in Path(trl.__file__).with_name("chat_templates").glob("*.jinja") if "training" not in path.name
    ]
    checked = 0
    for text in map(Path.read_text, files):
        special = {
            "<EOS>",
            *re.findall(r"<[|｜][^<>\s'\"]*>|<[^<>\s'\"]*\|>|<(?:end|start)_of_\w+>|\[/?[A-Z_]+\]", text),
        }
        template = ChatTemplate(
            {"default": text}, {"bos_token": "", "eos_token": "<EOS>"}, {}, datetime.date(2025, 1, 1)
        )
        for messages in conversations:
            try:
                whole = template.render(messages)
            except ValueError:
                continue
            if "one said" in whole:  # some templates take only lists of parts
                spans = TurnFinder(special, "<EOS>").spans(
                    whole, messages, lambda part, ask, template=template: template.render(part, None, ask)
                )
                one, two = (whole[start:end] for start, end in spans)
                assert "one said" in one and "two said" in two and "ASKED" not in one + two and "two" not in one
                checked += 1
    assert checked > 250


@pytest.mark.parametrize(
    ("messages", "template", "reason"),
    [
        (None, None, "field 'messages' is missing"),
        ([user("Hi")], None, "has no assistant turn"),
        ([{"from": "human", "value": "Hi"}], None, "which has no role"),
        ([user("Hi"), {"role": "assistant"}], None, "which has no content"),
        (CHATS[1], "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}", "No system"),
        (CHATS[1], "{% if messages[0].role == 'system' %}{{ ''.__class__.__mro__ }}{% endif %}", "SecurityError"),
        (
            CHATS[1],
            "{% if messages[0].role == 'system' and add_generation_prompt %}BOT:{% endif %}",
            "cannot be located",
        ),
    ],
)
def test_a_bad_conversation_is_named_or_left_out(tmp_path, messages, template, reason):
    keys = {"template": AutoTokenizer.from_pretrained(folder_of(CHAT)).chat_template + template} if template else {}
    rows, stream = [{"messages": CHATS[0]}, {"messages": messages}], {"pack": {"length": 64}}
    with pytest.raises(ConfigError, match=rf"\(a.jsonl, line 2\).*{reason}"):
        stream_of(tmp_path, rows, "chat", CHAT, stream, **keys)
    assert stream_of(tmp_path, rows, "chat", CHAT, stream | {"on_error": "skip"}, **keys).frame().header[
        "documents"
    ] == [[0]]
    with pytest.raises(SampleError, match=rf"\(a.jsonl, line 2\).*{reason}"):
        stream_of(tmp_path, rows, "chat", CHAT, **keys).all()


def test_a_misspelt_role_is_counted(tmp_path):
    misspelt = [user("Hi"), {"role": "Assistant", "content": "Hello"}, user("Bye"), assistant("Bye")]
    rows = [{"messages": CHATS[1]}, {"messages": misspelt}]
    notes = stream_of(tmp_path, rows, "chat", CHAT, {"pack": {"length": 64}}).notes
    assert "templates leave out, occurs in 1 sample, first in sample id 1 (a.jsonl, line 2)" in notes


def test_a_line_of_100_megabytes_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"\(a.jsonl, line 2\).*100,000,000 characters; the limit is"):
        stream_of(tmp_path, [{"text": "a"}, {"text": "word " * 20_000_000}], "tokenize", stream={"pack": {"length": 8}})


@pytest.mark.parametrize(
    ("op", "name", "keys", "message"),
    [
        ("tokenize", BERT, {}, r'names no end token. Name one, as in eos = "\[SEP\]"'),
        ("tokenize", GPT2, {"eos": "<end>"}, "which is no token of"),
        ("tokenize", GPT2, {"field": "txet"}, "no field 'txet'. Did you mean 'text'"),
        ("tokenize", GPT2, {"revision": "main"}, "is a path"),
        ("tokenize", "missing.json", {}, "cannot open path"),
        ("tokenize", str(Path(__file__).parent), {}, "holds no tokenizer"),
        ("tokenize", __file__, {}, "is not a tokenizer.json"),
        ("chat", GPT2, {}, "has no chat template"),
        ("chat", GPT2, {"template": "{% for %}"}, "line 1 of the chat template is not Jinja"),
        ("chat", CHAT, {"template_args": {"tokenize": True}}, "no variable of the template"),
    ],
)
def test_refusals(tmp_path, op, name, keys, message):
    with pytest.raises(ConfigError, match=message):
        stream_of(tmp_path, [{"text": "a", "messages": CHATS[0]}], op, name, {"pack": {"length": 8}}, **keys)


def test_pack_names_the_fields_that_it_drops_but_not_the_tokenized_text(tmp_path):
    stream = stream_of(tmp_path, [{"text": "a b", "url": "c"}], "tokenize", stream={"pack": {"length": 8}})
    assert "drops the fields url." in stream.notes


def test_two_token_fields_are_padded_or_packed_with_their_own_labels(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"q": "Q:", "good": " yes", "bad": " no no no"}] * 2)
    ops = [
        {"op": "tokenize", "tokenizer": str(folder_of(GPT2)), "prompt": "q", "field": f, "into": f"{f}_ids"}
        for f in ("good", "bad")
    ]
    batch = Inline(None, path, [*ops, {"op": "pad", "field": "bad_ids", "length": 8}]).all()
    assert batch["bad_ids"].shape == (2, 8) and [len(batch[f"{f}_ids_labels"][0]) for f in ("good", "bad")] == [4, 6]
    packed = Inline(None, path, ops, {"pack": {"length": 6, "field": "bad_ids"}}).all()
    np.testing.assert_equal(packed["labels"], np.array(batch["bad_ids_labels"]))
