"""njt.append, njt.attention and njt.check."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt
from njt import JaggedTensor
from tests.support.alone import assert_as_alone, ids, sequences


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def test_append(device):
    x = JaggedTensor([[1.0, 2], [], [3]], device=device)
    assert njt.append(x, torch.tensor([[7.0], [8], [9]], device=device)).tolist() == [[1, 2, 7], [8], [3, 9]]
    assert njt.append(x, x[:, 1:]).tolist() == [[1, 2, 2], [], [3]]
    assert torch.cat([x.long(), torch.ones(3, 1, dtype=torch.long, device=device)], 1).tolist() == [
        [1, 2, 1],
        [1],
        [3, 1],
    ]


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({}, lambda distance: distance == distance),
        ({"causal": True}, lambda distance: distance >= 0),
        ({"causal": True, "window": 2}, lambda distance: (distance >= 0) & (distance < 2)),
        ({"window": 2}, lambda distance: distance.abs() < 2),
        ({"window": (None, 1)}, lambda distance: distance >= -1),
    ],
)
def test_attention_lines_up_the_ends(options, sees, device):
    def run(q, k):
        q, k = heads(q), heads(k, 1)
        if isinstance(q, JaggedTensor):
            return njt.attention(q, k, k.cos(), **options)
        distance = torch.arange(k.size(2) - q.size(2), k.size(2))[:, None] - torch.arange(k.size(2))
        return F.scaled_dot_product_attention(q, k, k.cos(), sees(distance).to(device), enable_gqa=True)

    on = {"dtype": torch.float32, "device": device}
    assert_as_alone(run, sequences([2, 1, 4], 8, **on), sequences([5, 3, 4], 4, **on), rtol=1e-3, atol=1e-3)


def test_attention_over_no_keys_is_zero():
    q, k = (heads(JaggedTensor(sequences(lengths, 4))) for lengths in ([1, 2], [0, 1]))
    assert njt.attention(q, k, k)[0].unique().tolist() == [0]


def test_batched_decoding_matches_each_prompt_alone():
    torch.manual_seed(0)
    tokens, places = (torch.nn.Embedding(20, 8, dtype=torch.float64) for _ in range(2))
    qkv = torch.nn.Linear(8, 24, dtype=torch.float64)

    def project(ids, positions):
        return (heads(each) for each in qkv(tokens(ids) + places(positions)).chunk(3, -1))

    def choose(attended):
        return (attended.transpose(1, 2).flatten(2)[:, -1] @ tokens.weight.T).argmax(-1, keepdim=True)

    prompts = ids([4, 1, 7], 20)
    text = JaggedTensor(prompts)
    q, keys, values = project(text, text.positions())
    for _ in range(5):
        following = choose(njt.attention(q, keys, values, causal=True))
        q, k, v = project(following, text.lengths()[:, None])
        text, keys, values = njt.append(text, following), njt.append(keys, k), njt.append(values, v)

    for prompt, found in zip(prompts, text.tolist(), strict=True):
        alone = prompt[None]
        for _ in range(5):
            attended = F.scaled_dot_product_attention(
                *project(alone, torch.arange(alone.size(1))), is_causal=True
            )
            alone = torch.cat([alone, choose(attended)], 1)
        assert found == alone[0].tolist()


def test_attention_on_dense_tensors():
    q, k = torch.randn(2, 2, 1, 4), torch.randn(2, 2, 3, 4)
    assert_close(njt.attention(q, k, k, causal=True), F.scaled_dot_product_attention(q, k, k))


def test_check_passes_right_code_and_returns_its_result():
    x, scale = JaggedTensor(sequences([2, 3, 1], 4)), torch.rand(3, 1, 1)

    def function(x, scale, mask):
        return {"rows": (x * scale).view(-1, 4), "pooled": [(x * mask[..., None]).mean(1)], "loss": x.sum()}

    assert njt.check(function, x, scale, mask=x.mask())["loss"] == x.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(1) / x.size(1),
        lambda x: x - x.mean(),
        lambda x: x[:, : x.size(1) // 2],
        lambda x: x * torch.linspace(0, 1, x.size(1))[:, None],
    ],
)
def test_check_finds_where_t_leaks(function):
    with pytest.raises(AssertionError, match="sequence 0"):
        njt.check(function, JaggedTensor(sequences([2, 4, 1], 4)))


def test_check_finds_a_loss_that_counts_the_padding():
    with pytest.raises(AssertionError, match="larger T"):
        njt.check(lambda x: (x, x.sum() / len(x.view(-1))), JaggedTensor(sequences([2, 4], 4)))


def test_check_cannot_pass_by_comparing_nothing():
    with pytest.raises(ValueError, match="no output"):
        njt.check(torch.sum, JaggedTensor(sequences([2, 4], 4)))


@pytest.mark.parametrize("lengths", [[3, 5, 2], [3, 0, 1]], ids=str)
def test_check_crops_masks_and_skips_empty_sequences(lengths):
    x = JaggedTensor(sequences(lengths, 4))
    causal = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()

    def attend(x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).amax(1)

    for mask in (x.mask()[:, None], causal.expand(3, -1, -1), causal[None]):
        njt.check(attend, x, mask)
