import dataclasses
import hashlib
import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvconnector as kvc


def items(*spans):
    return [kvc.Media(offset, length, f"image {offset}") for offset, length in spans]


def shared(one, other):
    return sum(a == b for a, b in zip(one.keys, other.keys, strict=True))


@pytest.mark.parametrize(("tokens", "blocks"), [(0, 0), (63, 0), (64, 1), (150, 2), (210, 3)])
def test_tokens_are_cut_to_full_blocks(tokens, blocks):
    prefix = kvc.Prefix.from_tokens(range(tokens), 64)
    assert len(prefix.keys) == blocks
    assert prefix.token_ids == tuple(range(blocks * 64))


def test_head_keeps_the_leading_keys_and_tokens():
    prefix = kvc.Prefix.from_tokens(range(100), 16)
    assert prefix.head(2) == kvc.Prefix.from_tokens(range(32), 16)
    assert prefix.head(2).token_ids == tuple(range(32))
    assert prefix.head(99) == prefix
    assert prefix.head(2).reusable(2) == 2


def test_a_prefix_is_immutable_and_keeps_its_tokens_out_of_logs():
    tokens = np.arange(7000, 7032)
    prefix = kvc.Prefix.from_tokens(tokens, 16)
    tokens[:] = 0
    assert prefix.token_ids[0] == 7000
    assert "7000" not in repr(prefix)
    with pytest.raises(dataclasses.FrozenInstanceError):
        prefix.keys = ()


@pytest.mark.parametrize("convert", [tuple, iter, np.array, torch.tensor, lambda ids: np.array(ids, dtype=">u2")])
def test_every_container_of_the_same_tokens_gives_the_same_keys(convert):
    tokens = list(range(40))
    assert kvc.Prefix.from_tokens(convert(tokens), 16).keys == kvc.Prefix.from_tokens(tokens, 16).keys


def test_a_key_depends_on_every_earlier_token():
    changed = list(range(64))
    changed[20] = 999
    assert shared(kvc.Prefix.from_tokens(range(64), 16), kvc.Prefix.from_tokens(changed, 16)) == 1


def test_salt_and_adapter_cannot_stand_in_for_each_other():
    options = [{}, {"salt": ""}, {"salt": "a"}, {"adapter": "a"}, {"salt": "ab", "adapter": "c"}]
    options += [{"salt": "a", "adapter": "bc"}, {"salt": "\ud800"}]
    assert len({kvc.Prefix.from_tokens(range(16), 16, **option).keys for option in options}) == len(options)
    assert len({kvc.Prefix.from_hashes(["h"], 16, **option).keys for option in options}) == len(options)


@pytest.mark.parametrize("other", [kvc.Media(40, 10, "b"), kvc.Media(41, 10, "a"), kvc.Media(40, 11, "a")])
def test_media_changes_its_own_block_and_all_later_ones(other):
    first = [kvc.Media(40, 10, "a")]
    assert shared(*(kvc.Prefix.from_tokens(range(80), 16, media=media) for media in (first, [other]))) == 2
    assert shared(*(kvc.Prefix.from_hashes(list("vwxyz"), 16, media=media) for media in (first, [other]))) == 2


def test_hashes_from_the_middle_of_a_chain_give_the_same_keys():
    media = items((5, 20), (50, 4))
    whole = kvc.Prefix.from_hashes(list("vwxyz"), 16, media=media)
    assert kvc.Prefix.from_hashes(list("xyz"), 16, media=media, first_block=2, parent="w").keys == whole.keys[2:]


def test_a_request_without_token_ids_matches_nothing():
    assert kvc.Prefix.from_tokens(None, 16).reusable(3) == 0


@pytest.mark.parametrize(("length", "reusable"), [(16, 0), (64, 3), (65, 4)])
def test_a_token_is_always_left_to_compute(length, reusable):
    assert kvc.Prefix.from_tokens(range(length), 16).reusable(99) == reusable


@pytest.mark.parametrize(
    ("media", "matched", "result"),
    [
        (None, 64, 64),
        ([], 128, 128),
        (items((40, 100), (200, 80)), 256, 192),
        (items((100, 100), (200, 80)), 256, 64),
        (items((60, 100), (180, 100)), 256, 0),
        (items((5, 10), (200, 56)), 256, 256),
        (items((128, 50)), 128, 128),
        (items((128, 50), (190, 100)), 256, 128),
    ],
)
def test_a_match_is_rolled_back_out_of_media(media, matched, result):
    assert kvc.Prefix.from_tokens(range(400), 64, media=media).reusable(matched // 64) * 64 == result


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 12)), max_size=5), st.integers(0, 80), st.integers(0, 25))
def test_reusable_is_the_furthest_allowed_cut(gaps, length, matched):
    media, end = [], 0
    for gap, size in gaps:
        media.append(kvc.Media(end + gap, size, "x"))
        end += gap + size
    allowed = [
        blocks
        for blocks in range(matched + 1)
        if blocks * 4 < length and not any(item.offset < blocks * 4 < item.offset + item.length for item in media)
    ]
    assert kvc.Prefix.from_tokens(range(length), 4, media=media[::-1]).reusable(matched) == max(allowed, default=0)


def test_a_media_digest_includes_shape_and_dtype():
    values = np.arange(24, dtype=np.float32)
    forms = [values.reshape(6, 4), values.reshape(4, 6), values.view(np.uint8), values.tobytes()]
    digests = [kvc.Media.from_data(form, offset=0, length=1).digest for form in forms]
    assert digests[0] == "20d18695266a8f52abc59159d8a3022c8de45119567bccb46ac9c76e273f37b5"
    assert len(set(digests)) == len(forms)
    transposed = torch.from_numpy(forms[0].T.copy()).T
    assert kvc.Media.from_data(transposed, offset=0, length=1).digest == digests[0]


@pytest.mark.parametrize("data", [np.array([object()]), [1, 2], {"a": 1}, "text", np.ma.array([1], mask=[True])])
def test_media_that_would_need_pickling_is_refused(data):
    with pytest.raises(ValueError, match="cannot digest"):
        kvc.Media.from_data(data, offset=0, length=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kvc.Prefix.from_tokens([1.5] * 16, 16), "integers"),
        (lambda: kvc.Prefix.from_tokens([1 << 70], 16), "integers"),
        (lambda: kvc.Prefix.from_tokens("text", 16), "not str"),
        (lambda: kvc.Prefix.from_tokens(torch.zeros(1, 32, dtype=torch.long), 16), "flat"),
        (lambda: kvc.Prefix.from_tokens([3, -1], 16), "token 1 has a negative id"),
        (lambda: kvc.Prefix.from_tokens([1], 0), "block_size"),
        (lambda: kvc.Prefix.from_tokens([1], 16, salt=5), "salt"),
        (lambda: kvc.Prefix.from_tokens(range(1 << 40), 16), "at most 16,777,216 tokens"),
        (lambda: kvc.Prefix.from_tokens([1], 16, media=items((0, 10), (9, 4))), "overlap"),
        (lambda: kvc.Prefix.from_hashes([12], 16), "block hash"),
        (lambda: kvc.Prefix.from_hashes(["a", "a"], 16), "chained"),
        (lambda: kvc.Prefix.from_hashes({"a", "b"}, 16), "sequence"),
        (lambda: kvc.Prefix.from_tokens([1], 16, media=kvc.Media(0, 1, "a")), "list of Media"),
        (lambda: kvc.Media(0, 0, "a"), "length"),
        (lambda: kvc.Media(0, 1, ""), "digest"),
        (lambda: kvc.Prefix.from_tokens([1], 16).head(-1), "blocks"),
        (lambda: kvc.Prefix.from_tokens([1], 16).reusable(-1), "matched"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_keys_follow_the_documented_encoding():
    def field(tag, kind, content):
        return bytes([len(tag)]) + tag + kind + struct.pack("<Q", len(content)) + content

    root = field(b"kvconnector", b"s", b"tokens") + field(b"block_size", b"i", struct.pack("<q", 2))
    root = hashlib.sha256(root + field(b"salt", b"s", b"x") + field(b"adapter", b"n", b"")).digest()
    key = hashlib.sha256(field(b"parent", b"b", root) + field(b"tokens", b"b", struct.pack("<2q", 7, 8))).digest()
    assert kvc.Prefix.from_tokens([7, 8], 2, salt="x").keys == (key,)


def everything(prefix):
    """All that the core can read of a prefix, with the chain under an adapter's sampled digest."""
    facts = {field.name: getattr(prefix, field.name) for field in dataclasses.fields(prefix)}
    return facts | {"_tokens": prefix.token_ids, "_sampled": prefix._sampled and everything(prefix._sampled)}


REQUESTS = st.fixed_dictionaries(
    {
        "salt": st.sampled_from([None, "tenant"]),
        "adapter": st.sampled_from([None, "adapter", f"{'a' * 64}+sampled:{'b' * 64}"]),
        "media": st.sampled_from([None, items((2, 7), (9, 1), (22, 3))]),
        "prompt_length": st.none() | st.integers(0, 40),
    }
)
TOKENS = st.lists(st.integers(0, 3) | st.integers(0, 2**63 - 1), max_size=40)


@given(TOKENS, st.lists(st.integers(0, 40), min_size=1, max_size=4), REQUESTS)
def test_extended_prefix_is_the_one_made_from_all_the_tokens(tokens, cuts, options):
    cuts = sorted(cuts)
    prefix = kvc.Prefix.from_tokens(tokens[: cuts[0]], 4, **options)
    for start, end in zip(cuts, [*cuts[1:], None], strict=True):
        prefix = prefix.extended(tokens[start:end])
        assert everything(prefix) == everything(kvc.Prefix.from_tokens(tokens[:end], 4, **options))


@given(TOKENS, st.integers(0, 40), st.integers(0, 11), REQUESTS)
def test_head_and_a_tail_sent_later_join_to_the_whole(tokens, known, cut, options):
    earlier = kvc.Prefix.from_tokens(tokens[:known], 4, **options).head(cut)
    whole = kvc.Prefix.from_tokens(tokens, 4, **options)
    sent = pickle.loads(pickle.dumps(whole.tail(len(earlier.keys))))
    assert everything(earlier + sent) == everything(whole)


def test_pickled_tail_carries_only_its_own_blocks():
    prefix = kvc.Prefix.from_tokens(range(32768), 16)
    assert len(prefix.token_ids) == 32768
    assert len(pickle.dumps(prefix.tail(2047))) < 600
    assert len(pickle.dumps(prefix.head(1))) < 600
    assert len(pickle.dumps(prefix)) < 600 + 2048 * (32 + 16 * 4)


def test_parts_that_do_not_meet_are_not_joined():
    ours, other = kvc.Prefix.from_tokens(range(16), 4), kvc.Prefix.from_tokens(range(1, 17), 4)
    for later in (ours.tail(1), ours.tail(3), ours, other.tail(2)):
        with pytest.raises(ValueError, match="does not begin where"):
            ours.head(2) + later


def test_only_a_whole_prefix_of_tokens_is_extended():
    prefix = kvc.Prefix.from_tokens(range(9), 4, media=items((10, 2)))
    for cut in (prefix.head(1), prefix.tail(1), kvc.Prefix.from_hashes([], 4)):
        with pytest.raises(ValueError, match="only a whole prefix"):
            cut.extended([1])
    assert prefix.extended([9, -1, -1]).token_ids[8:] == (8, 9, -1, -1)
    with pytest.raises(ValueError, match="token 12 has a negative id"):
        prefix.extended([9, -1, -1, -1])


@pytest.mark.parametrize("first", [1, 2**40])
def test_prefix_keeps_its_tokens_when_the_callers_array_changes(first):
    tokens = np.array([first, 2, 3, 4])
    prefix = kvc.Prefix.from_tokens(tokens, 4)
    tokens[:] = 0
    assert prefix.token_ids == (first, 2, 3, 4)
