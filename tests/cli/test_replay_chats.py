"""`replay` on OpenAI chat requests and ShareGPT files."""

import gzip
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from kvconnector.cli.replay import chats, json_items, tokens, trace
from tests.eviction.workloads import as_lines, chat

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ mood or '' }} "
    "{% for message in messages %}{% if message.role == 'judge' %}{{ raise_exception('no judges') }}{% endif %}"
    "{{ message.role }} {{ message.content.split('</think>')[-1] }} "
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments.word }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
TALKS = [["a b c", "d e f", "g", "h h h"], ["a b c", "e"], ["b", "c", "d", "e", "f"]]
SHAREGPT = [
    {"id": "é", "conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(talk)]}
    for talk in TALKS
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import tokenizers
    import transformers

    vocabulary = ["?", "user", "assistant", *"abcdefgh"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    transformers.LlamaConfig().save_pretrained(folder)
    return folder


@pytest.fixture
def replay(cli, model, tmp_path):
    def replay(content, *flags):
        (path := tmp_path / "chats").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("replay", path, "--model", model, "--block-tokens", 1, "--capacity-blocks", 999, "--json", *flags)

    return replay


def as_jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def counts(outcome):
    """The requests, their blocks and their hits."""
    report = outcome.json
    assert report["results"][0]["hit_rate"] == report["ceiling"]
    return report["requests"], report["blocks"], round(report["ceiling"] * report["blocks"])


def asking(content="a b c", **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"word": "d e"}'}}]}


@pytest.mark.parametrize(
    ("second", "blocks", "hits"),
    [
        (asking(), 5, 5),
        ({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": asking("a b d")}, 5, 3),
        (asking([{"type": "text", "text": "a b"}, {"type": "text", "text": "c"}]), 5, 5),
        (asking([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "x"}}]), 4, 2),
        (asking(cache_salt="tenant"), 5, 0),
        (asking(model="an adapter"), 5, 0),
        (asking(tools=[{"type": "function", "function": {"name": "h"}}]), 6, 0),
        (asking(chat_template_kwargs={"mood": "h", "chat_template": "a"}), 6, 0),
        ({"messages": [*asking()["messages"], CALL]}, 8, 5),
        (asking("a \ud83d"), 4, 2),
    ],
)
def test_a_chat_request_hits_what_its_prompt_shares(replay, second, blocks, hits):
    assert counts(replay(as_jsonl([asking(), second]))) == (2, 5 + blocks, hits)


@pytest.mark.parametrize(
    "content",
    [
        as_jsonl(SHAREGPT),
        json.dumps(SHAREGPT),
        "\ufeff\r\n" + json.dumps(SHAREGPT, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n\r\n",
        gzip.compress(json.dumps(SHAREGPT).encode(), mtime=0),
        json.dumps(SHAREGPT).replace("d e f", "<think>g g</think> d e f"),
        json.dumps([{"conversations": []}, *SHAREGPT]).replace('[{"from', '[{"from": "gpt", "value": "h"}, {"from'),
    ],
    ids=["lines", "array", "windows", "gzip", "reasoning", "opening answer"],
)
def test_each_turn_of_a_conversation_is_a_request_that_can_hit_the_last_answer(replay, monkeypatch, content):
    monkeypatch.setattr(json_items, "_PIECE", 7)
    assert counts(replay(content, "--conversations", 1)) == (6, (5 + 11) + 5 + (3 + 7 + 11), 8 + 5 + (1 + 4 + 8))


def test_conversations_are_interleaved_and_keep_the_order_of_their_turns(model, tmp_path):
    (path := tmp_path / "chats").write_text(json.dumps(SHAREGPT[2:] * 20))
    alone, mixed = (trace.read(path, 1, None, str(model), at_once).prompt_blocks for at_once in (1, 8))
    assert alone == [3, 7, 11] * 20 and sorted(mixed) == sorted(alone)
    going_on = [mixed[:end].count(3) - mixed[:end].count(11) for end in range(61)]
    assert min(going_on) == 0 and 4 < max(going_on) <= 8


def test_a_long_conversation_is_tokenized_once(replay, monkeypatch):
    rendered, render = [], tokens.Tokenizer._render
    monkeypatch.setattr(tokens.Tokenizer, "_render", lambda *given: rendered.append(render(*given)) or rendered[-1])
    assert counts(replay(json.dumps([{"conversations": SHAREGPT[1]["conversations"] * 50}]), "--capacity-blocks", 1))
    assert len(rendered) == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (as_jsonl([asking(), {"messages": "a"}]), ("line 2 of", "needs messages")),
        (as_jsonl([asking(7)]), ("line 1 of", "neither a text nor a list")),
        (as_jsonl([{"body": {"input": "a"}}]), ("/v1/chat/completions",)),
        (as_jsonl([{"messages": [{"role": "judge", "content": ""}]}]), ("chat template", "no judges")),
        (as_jsonl([asking("a" * 101)]), ("100 characters",)),
        (json.dumps([SHAREGPT[0], {"conversations": [{"from": "cat"}]}]), ("item 2 of", "'cat'", "human")),
        (json.dumps([{"conversations": [{}] * (2 * chats.MAX_TURNS + 2)}]), ("1,024 turns",)),
        (json.dumps(SHAREGPT)[:-30], ("item 3 of", "cut short")),
        (json.dumps(SHAREGPT)[:-1], ("item 3 of", "end of the array")),
        (json.dumps(SHAREGPT) * 2, ("after the end",)),
        (json.dumps(SHAREGPT).encode("utf-16"), ("UTF-8",)),
        ("[]", ("no request",)),
    ],
    ids=range(12),
)
def test_a_chat_that_cannot_be_replayed_is_refused_with_the_cause(replay, monkeypatch, content, words):
    monkeypatch.setattr(tokens, "MAX_TEXT", 100)
    assert replay(content).fails_with(*words)


def test_progress_goes_to_a_terminal_and_leaves_the_json_alone(tmp_path, cli):
    (path := tmp_path / "trace").write_text(as_lines(chat(50)))
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", "from kvconnector.cli import main; main()", "replay", path, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as child:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while piece := os.read(screen, 4096):
                shown += piece
        os.close(screen)
        report = json.loads(child.stdout.read())
    reading, _, replaying = shown.partition(b"Replaying")
    assert b"Reading" in reading and b"100%" in reading and b"100%" in replaying
    piped = cli("replay", path, "--json")
    assert (piped.json, piped.err) == (report, "")
