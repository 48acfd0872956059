"""Every way of attending, against one dense mask."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_patterns import PATTERNS, segment, two_copies
from lora_kit import LoraKitError
from lora_kit.batch import dense_mask
from lora_kit.builtin.kernels import attention as attention_kernels
from lora_kit.builtin.kernels.attention import choose_kernel
from lora_kit.layers import PackedAttention, Segment, Span, attention_calls, open_blocks, pack
from lora_kit.network.padding import pattern_spans
from support import close


def dense_attention(query, key, value, mask):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), value)


def documented(q, k, v, cu_q, cu_k, max_q, max_k, causal):
    """What flash-attn's documentation says that a variable-length call means."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[0], cu_q[-1], cu_k[0], cu_k[-1]) == (0, len(q), 0, len(k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max()) and type(max_q) is type(max_k) is int
    blocks = [torch.ones(rows, columns) for rows, columns in zip(cu_q.diff(), cu_k.diff(), strict=True)]
    blocks = [block.tril(block.shape[1] - block.shape[0]) if causal else block for block in blocks]
    return dense_attention(q, k, v, torch.block_diag(*blocks).bool())


def flash2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    assert (dropout_p, softmax_scale) == (0, None)
    return documented(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)


def flash3(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_q=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
):
    assert (seqused_q, seqused_k, softmax_scale) == (None, None, None)
    return documented(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)


def flash4(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, causal=False):
    assert qv is None
    return documented(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal), None


def varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1)):
    assert query.shape[1] == key.shape[1]
    assert window_size == (-1, 0) or min(window_size) >= max(max_q, max_k), "(-1, -1) would take torch 2.14 to cuDNN"
    return documented(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size == (-1, 0))


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash2))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_varlen_func=flash3))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=flash4))
    monkeypatch.setitem(sys.modules, "flash_attn_3.flash_attn_interface", None)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen)


def compare(kernel, shapes, device="cpu", dtype=torch.float32, tolerance=1e-5):
    batch = pack([segment(*shape) for shape in shapes]).to(torch.device(device))
    tokens = len(batch.ids)
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, heads, 32).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    ours = PackedAttention(kernel)(*inputs, batch).float()
    wanted = dense_attention(*(t.float() for t in inputs), dense_mask(batch.spans, tokens, tokens).to(device)).flatten(
        1
    )
    close(ours, wanted, tolerance)
    grad = torch.randn_like(ours)
    close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(wanted, inputs, grad), 5 * tolerance)
    return batch.memo[kernel]


@pytest.mark.parametrize("kernel", ["sdpa", "flash2", "flash3", "flash4", "varlen"])
@settings(max_examples=30)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from(PATTERNS), st.integers(2, 100), st.sampled_from([4, 16])), min_size=1, max_size=4
    )
)
def test_outputs_and_gradients(kernel, shapes, stand_ins):
    compare(kernel, shapes)


@settings(max_examples=30)
@given(window=st.integers(1, 12), lengths=st.lists(st.integers(0, 40), min_size=1, max_size=3))
def test_open_blocks_with_a_window_and_a_scale(window, lengths):
    parts = [open_blocks(np.arange(n), dict.fromkeys([max(n - 9, 0), n * (n > 5)], np.full(5, -1))) for n in lengths]
    batch, example = pack(parts), torch.arange(len(parts)).repeat_interleave(torch.tensor(list(map(len, parts))))
    at, is_open = batch.positions, batch.ids < 0
    block = (is_open.cumsum(0) - 1) // 5
    start = at - is_open * ((is_open.cumsum(0) - 1) % 5)  # a clean token's position, or a block's first
    behind = start[:, None] - at
    clean = (example[:, None] == example) & ~is_open & (behind >= is_open[:, None].long()) & (behind < window)
    seen = clean | (is_open[:, None] & is_open & (block[:, None] == block))
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(len(at), heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    ours = PackedAttention(window=window, scale=0.5)(*inputs, batch)
    close(ours, wanted := dense_attention(2 * query, key, value, seen).flatten(1), 1e-5)
    grad = torch.randn_like(ours)
    close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(wanted, inputs, grad), 5e-5)


def test_variable_lengths_take_one_call_until_the_keys_to_copy_are_too_many(stand_ins, monkeypatch):
    assert len(compare("flash2", [("two-copies", 96, 16), ("two-copies", 48, 16)])) == 1
    monkeypatch.setattr(attention_calls, "GATHERED_KEYS", 100)
    assert len(compare("flash2", [("two-copies", 96, 16), ("two-copies", 48, 16)])) > 3
    assert len(compare("flash2", [("full", 90), ("full", 40), ("full", 7)])) == 1


@pytest.mark.parametrize("kernel", ["sdpa", "flash2"])
def test_a_long_block_diffusion_example_is_not_gathered_block_by_block(kernel, stand_ins):
    ids = np.arange(2048)
    spans = two_copies(ids, ids, ids, 32).spans
    calls = attention_calls.plan_calls(spans, kernel, torch.device("meta"))  # as on any GPU
    copied = sum(len(call.keys) for call in calls if not isinstance(call.keys, slice))
    assert copied < sum(span.key_count for span in spans) / 16 and len(calls) < 10
    compare(kernel, [("full", 9), ("two-copies", 600), ("two-copies", 30)])


def test_small_blocks_are_not_sequences_of_a_variable_length_kernel(stand_ins):
    ids = np.arange(120)
    spans = pack([two_copies(ids, ids, ids[30:], 4)] * 64).spans
    calls = attention_calls.plan_calls(spans, "flash2", torch.device("meta"))
    assert len(calls) <= 32 and all(isinstance(call, attention_calls.BandCall) for call in calls)


@pytest.mark.parametrize("kernel", ["sdpa", "flash2"])
def test_planning_reads_each_span_a_few_times_however_many_there_are(kernel, stand_ins, monkeypatch):
    spans, reads, count = pack([segment("late-causal", 3)] * 400).spans, [], Span.key_count.fget
    monkeypatch.setattr(Span, "key_count", property(lambda span: reads.append(1) or count(span)))
    attention_calls.plan_calls(spans, kernel, torch.device("meta"))
    assert len(reads) < 8 * len(spans)


def test_no_call_is_open_to_cudnn(monkeypatch):
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*given, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*given, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    ids, x = np.arange(9), torch.ones(9, 2, 8, requires_grad=True)
    PackedAttention()(x, x, x, pack([Segment(ids, ids, ids, pattern_spans("full", 9, None))])).sum().backward()
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_band_of_causal_and_open_spans():
    spans = Span(range(5), (range(5),), True), Span(range(5, 8), (range(2), range(5, 8)), True)
    ids, last = np.arange(10), Span(range(8, 10), (range(1), range(8, 10), range(3, 5)), True)
    batch, inputs = pack([Segment(ids, ids, ids, (*spans, last))]), torch.randn(3, 10, 2, 8)
    wanted = dense_attention(*inputs, dense_mask(batch.spans, 10, 10)).flatten(1)
    close(PackedAttention()(*inputs, batch), wanted)
    assert [type(call) for call in batch.memo["sdpa"]] == [attention_calls.BandCall]


def test_two_copies_follow_the_block_diffusion_rule():
    ids = np.arange(30)
    part = two_copies(ids, -ids - 1, np.array([9, 26]), 8)
    block, noisy = torch.from_numpy(part.positions // 8), torch.from_numpy(part.ids < 0)
    own, earlier = block[:, None] == block, block[:, None] > block
    wanted = (earlier & ~noisy) | (own & (noisy[:, None] == noisy))
    assert torch.equal(dense_mask(part.spans, len(part), len(part)), wanted)
    assert block[noisy].unique().tolist() == [1, 3] and block[~noisy].unique().tolist() == [0, 1, 2]
    assert part.positions[part.rows].tolist() == [9, 26]


@pytest.fixture
def choice(stand_ins, monkeypatch):
    """Chooses as on a GPU, with the trial calls on the CPU."""
    trial = attention_kernels.try_kernel
    monkeypatch.setattr(attention_kernels, "try_kernel", lambda name, *_: trial(name, "cpu", torch.float32, 16))

    def choose(wanted="auto", generation=9, dtype=torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        return choose_kernel(wanted, torch.device("cuda"), dtype, 128)

    return choose


def test_choice_of_kernel(choice, monkeypatch, caplog):
    assert [choice(generation=number) for number in (7, 8, 9, 10)] == ["sdpa", "flash2", "flash3", "flash4"]
    assert choice(dtype=torch.float32) == "sdpa"
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.0")  # where an MI300 says 9.4
        assert choice() == "flash2"
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())  # as flash-attn 4 alone leaves it
    assert choice(generation=8) == "varlen" and not caplog.text
    with pytest.raises(LoraKitError, match="flash2 is unavailable: it is not installed"):
        choice("flash2")


def unbuilt(*_, **__):
    raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (unbuilt, "not enabled for build"),
        (lambda *inputs, window_size: varlen(*inputs, window_size=(-1, 0)), "its output was off"),
        (lambda q, *rest, **more: varlen(q.detach() + 0 * q, *rest, **more), "its gradient was off"),
        (lambda *inputs, **more: varlen(*inputs, **more) * torch.nan, "its output was off by nan"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_taken(kernel, reason, choice, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    assert choice(generation=8) == "sdpa" and reason in caplog.text
    with pytest.raises(LoraKitError, match=reason):
        choice("varlen")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["sdpa", "varlen", "flash2", "flash3", "flash4"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_real_kernels(kernel, pattern):
    try:
        choose_kernel(kernel, torch.device("cuda"), torch.float16, 32)
    except LoraKitError as error:
        pytest.skip(str(error))
    compare(kernel, [(pattern, 300), (pattern, 41)], "cuda", torch.float16, 5e-3)
