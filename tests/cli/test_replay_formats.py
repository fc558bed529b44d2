"""Other tools' traces are read as those tools mean them, or refused with the cause."""

import gzip
import json
import random

import pytest

from kvconnector.cli.replay import json_items, trace


@pytest.fixture
def replay(cli, tmp_path):
    def replay(rows, *flags):
        (tmp_path / "trace").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return cli("replay", tmp_path / "trace", "--policy", "lru", "--json", *flags)

    return replay


def row(ids, tokens=None, **fields):
    return {"input_length": 512 * len(ids) if tokens is None else tokens, "hash_ids": ids, **fields}


def counts(outcome):
    """The blocks of all requests, and how many of them unlimited memory would hit."""
    return outcome.json["blocks"], round(outcome.json["blocks"] * outcome.json["ceiling"])


def dynamo(ids, received, size=4):
    replay = {"trace_block_size": size, "input_length": size * len(ids) - 1, "input_sequence_hashes": ids}
    request = {"request_received_ms": received, "replay": replay}
    return {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}


def test_a_turn_from_aiperf_adds_to_its_session_after_the_answer(replay):
    rows = [
        row([1, 2, 3], 1100, session_id="a", output_length=500, timestamp=0, group_id=0),
        row([4], 448, session_id="a", output_length=512, delay=10),
        row([5], session_id="a", delay=10),
        row([1, 2, 3], 1100, session_id="b", output_length=500, timestamp=5, group_id=0),
        row([4], 448, session_id="b", delay=10),
    ]
    outcome = replay(rows)
    assert counts(outcome) == (2 + 4 + 6 + 2 + 4, 2 + 4 + 2 + 2)  # the answers differ, and so does what follows them
    assert "what it adds" in outcome.json["notes"][0]
    assert counts(replay(rows, "--trace-format", "mooncake")) == (5, 2)


def test_turns_that_add_give_the_blocks_that_their_tokens_would(replay):
    rng, rows, prompts, tokens = random.Random(0), [], [], {}
    for line in range(300):
        session, ids, answer = rng.randrange(60), rng.choices(range(2), k=rng.randint(1, 3)), rng.choice([0, 0, 3, 8])
        length = 4 * len(ids) - rng.choice([0, 0, 1])
        rows.append(row(ids, length, session_id=str(session), output_length=answer))
        prompts.append(tokens.get(session, ()) + tuple((ids[at // 4], at % 4) for at in range(length)))
        tokens[session] = prompts[-1] + (line,) * answer
    blocks = [prompt[:end] for prompt in prompts for end in range(4, len(prompt) + 1, 4)]
    outcome = replay(rows, "--trace-format", "mooncake-delta", "--block-tokens", 4)
    assert counts(outcome) == (len(blocks), len(blocks) - len(set(blocks)))


def test_turns_that_repeat_their_session_are_whole_prompts_and_others_need_the_flag(replay):
    whole = [row(ids, session_id="a") for ids in ([1], [1, 2], [1, 2, 3], [7, 8])]
    assert counts(replay(whole)) == (8, 3)
    added = [row(ids, session_id="a") for ids in ([1], [2], [3])]
    assert replay(added).fails_with("line 2 of", "--trace-format mooncake-delta")
    assert counts(replay(added, "--trace-format", "mooncake-delta")) == (6, 3)


@pytest.mark.parametrize(
    ("fields", "hits"),
    [
        ([{}, {}, {}, {}], 2),
        ([{"timestamp": 0}, {"timestamp": 2}, {"timestamp": 1}, {"timestamp": "3.5"}], 0),
        ([{"created_time": 0}, {"created_time": 2}, {"created_time": 1}, {"created_time": 3}], 0),
        ([{"timestamp": 0}, {"timestamp": 2}, {"timestamp": 1}, {}], 2),
        (
            [{"session_id": "a", "timestamp": 0}, {"session_id": "a", "delay_ms": 2}]
            + [{"timestamp": t} for t in (1, 3)],
            0,
        ),
    ],
    ids=["no times", "timestamp", "created_time", "some times", "delay"],
)
def test_requests_are_served_as_they_arrive(replay, fields, hits):
    rows = [row([block], **more) for block, more in zip([1, 1, 2, 2], fields, strict=True)]
    report = replay(rows, "--capacity-blocks", 1).json
    assert report["results"][0]["hit_rate"] == hits / 4
    assert any("order of their timestamps" in note for note in report["notes"]) == (hits == 0)
    assert any("some have no timestamp" in note for note in report["notes"]) == (fields[0] != fields[3] == {})


def test_dynamos_request_trace_and_its_other_field_names_are_read(replay):
    big = (1 << 64) - 1
    tool = {"schema": "dynamo.request.trace.v1", "event_type": "tool_end"}
    rows = [dynamo([big, 2, 9], 0), tool, {"timestamp": 1, "event": dynamo([big, 2, 8], 2)}, dynamo([big - 1, 2, 9], 1)]
    report = replay(rows, "--capacity-blocks", 2, "--capacity-blocks", 4).json
    assert (report["block_tokens"], [result["hit_rate"] for result in report["results"]]) == (4, [0, 2 / 6])
    assert replay(rows, "--block-tokens", 512).fails_with("blocks of 4 tokens", "leave out --block-tokens")
    assert counts(replay([{"input_tokens": 512, "output_tokens": 1024, "hash_ids": [1, 2, 3]}] * 2)) == (2, 1)


def test_bailians_ids_stand_for_sixteen_tokens_wherever_those_are(replay):
    chats = [([1, 2, 3], 40, -1), ([1, 2, 4, 5], 64, 0), ([6, 2], 32, -1)]
    rows = [row(ids, n, chat_id=at, parent_chat_id=up, output_length=2000) for at, (ids, n, up) in enumerate(chats)]
    outcome = replay(rows, "--bytes-per-token", 1, "--capacity", 64)
    assert (outcome.json["block_tokens"], counts(outcome)) == (16, (8, 2))
    assert outcome.json["results"][0]["capacity_blocks"] == 4


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"text_input": "Hello"}, "prompt as text_input"),
        ({"messages": [{"role": "user", "content": "Hello"}]}, "need a tokenizer: give --model"),
        ({"block_size": 64, "requests": []}, "Weka"),
        ({"schema": "dynamo.agentic_mooncake", "version": 2}, "agentic"),
        (row([1], wait_for=["earlier"]), "agentic"),
        (dynamo([1], 0) | {"request": {}}, "without the hashes"),
        (dynamo([1], 0), "blocks of 4 tokens, and the lines before it of 512"),
        (row([1], 2000), "give every block an id"),
    ],
)
def test_a_line_that_cannot_be_replayed_is_refused_with_the_cause(replay, line, cause):
    assert replay([row([1]), line]).fails_with("line 2 of", cause)


@pytest.mark.parametrize(
    ("module", "limit", "most", "words"),
    [
        (json_items, "MAX_LINES", 3, "2 lines"),
        (trace, "MAX_BLOCKS", 6, "5 blocks"),
        (trace, "MAX_DISTINCT_BLOCKS", 3, "2 different blocks"),
    ],
)
def test_a_trace_may_reach_each_limit_and_not_pass_it(replay, monkeypatch, module, limit, most, words):
    rows, delta = [row([block], session_id="a") for block in range(3)], ("--trace-format", "mooncake-delta")
    monkeypatch.setattr(module, limit, most)
    assert counts(replay(rows, *delta)) == (6, 3)
    monkeypatch.setattr(module, limit, most - 1)
    assert replay(rows, *delta).fails_with(f"limit of {words}")


def test_a_huge_file_or_answer_is_refused_before_it_is_read(cli, replay, tmp_path, monkeypatch):
    rows = [row([1], session_id="a", output_length=10**30), row([2], session_id="a")]
    assert replay(rows, "--trace-format", "mooncake-delta").fails_with("line 2 of", "16,777,216 tokens")
    with (path := tmp_path / "trace").open("r+") as file:
        file.truncate(json_items.MAX_BYTES + 1)
    assert cli("replay", path).fails_with("1 GiB of text")
    path.write_bytes(gzip.compress(b"          \n" * 1000))
    monkeypatch.setattr(json_items, "MAX_BYTES", 5000)
    assert cli("replay", path).fails_with("1 GiB of text")
