"""Each rule against the dense op on each sequence alone. A new rule needs one new row here."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

from njt import JaggedTensor
from njt.routing import RULES
from tests.support.alone import assert_as_alone, assert_same_gradients, sequences

TABLE = torch.linspace(-1, 1, 16 * 4, dtype=torch.float64).view(16, 4)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def attend(q, k, **options):
    return F.scaled_dot_product_attention(
        q.unflatten(-1, (-1, 2)).transpose(1, 2), *[k.unflatten(-1, (-1, 2)).transpose(1, 2)] * 2, **options
    )


# x is (B, T, 4), and d is a dense (B, 4). These also hold for an empty sequence.
KERNEL_RULES = {
    "add_table": lambda x, d: x + TABLE[: x.size(1)],
    "times_per_sequence_table": lambda x, d: x * (d[:, None] * TABLE[: x.size(1)]),
    "per_sequence_operand": lambda x, d: d[:, None] / (x.abs() + 1),
    "sum": lambda x, d: (x.sum(1), x.sum((1, 2)), x.mT.sum(-1, keepdim=True)),
    "prod": lambda x, d: x.prod(1),
    "softmax": lambda x, d: (x.softmax(1), x.mT.log_softmax(2)),
    "cumsum": lambda x, d: (x.cumsum(1), (x > 0).cumsum(1)),
    "slices": lambda x, d: (x[:, :2], x[:, 1:], x[:, -2:], x[:, 1:-1], x[:, ::2], x[:, -3:2]),
    "pad": lambda x, d: F.pad(x, (1, 0, 2, 1), value=3.0),
    "attention": lambda x, d: attend(x, x.sin(), is_causal=True),
    "products": lambda x, d: (x @ x.mT @ x, x.mT @ x, x @ d[..., None]),
}
RULES_WITH_EMPTY = {
    **KERNEL_RULES,
    "pointwise": lambda x, d: (
        torch.where(x > 0, x, d[:, None]),
        2**x,
        1 - x,
        x.clamp(min=d[:, None]),
        x.lerp(-x, 0.3),
    ),
    "views": lambda x, d: (
        x.unflatten(2, (2, 2)).permute(0, 3, 1, 2),
        x[..., None].expand(-1, -1, -1, 3),
        x[..., 1],
    ),
    "round_trips": lambda x, d: (
        x.transpose(0, 1).flatten(0, 1).sin().view(x.size(1), x.size(0), 4).transpose(0, 1)
    ),
    "merged_features": lambda x, d: (x.flatten(1).exp(), x.flatten(1).sum(1), x.flatten(1).softmax(1)),
    "split": lambda x, d: (x.split([1, 3], 2)[1], *x.unbind(2), *x.chunk(2, -1)),
    "join_features": lambda x, d: (torch.cat([x, d[:, None].expand(x.shape)], 2), torch.stack([x, -x], 1)),
    "flip_and_roll": lambda x, d: (x.flip(1), x.flip(1, 2), x.roll(1, 1), x.roll((1, 2), (1, 2))),
    "diff": lambda x, d: (x.diff(dim=1), x.mT.diff(2), (x > 0).diff(dim=1), x.diff()),
    "first_and_last_rows_broadcast": lambda x, d: (
        x - x[:, :1],
        x[:, -1:].mT * x.mT,
        x.clone().sub_(x[:, -1:]),
        x[:, :1].expand_as(x),
        *(lambda s: (s - s[:, :, :1], s * s[:, -1:], s + s[:, :1, :1]))(x @ x.mT),
    ),
    "matrices_by_position": lambda x, d: (
        torch.einsum("btd,tde->bte", x, TABLE[: x.size(1), :, None] * TABLE[:4]),
        torch.einsum("bhtd,ted->bhte", torch.stack([x, -x], 1), TABLE[: x.size(1), None] + TABLE[:3]),
    ),
    "sort": lambda x, d: (*x.sort(1), *x.sort(2, descending=True), x.gather(1, x.argsort(1))),
    "scans": lambda x, d: (x.cumprod(1), x.logcumsumexp(1), *x.cummax(1)),
    "repeat": lambda x, d: (x.repeat(1, 2, 2), x.repeat_interleave(2, 1), x.repeat_interleave(2, 2)),
    "logic": lambda x, d: ((x > 0).all(1), (x > 0).any((1, 2)), (x > 0).count_nonzero(1)),
    "norms": lambda x, d: (
        x.norm(dim=1),
        x.norm(1, (1, 2)),
        F.normalize(x, dim=1),
        x.logsumexp(1),
        F.rms_norm(x, (4,)),
    ),
    "gather_features": lambda x, d: (
        x.gather(2, x.argmax(2, keepdim=True)),
        x[..., [3, 0]],
        x.topk(2).values,
    ),
    "scatter_features": lambda x, d: x.scatter(2, x.argmin(2, keepdim=True), 5.0),
    "look_up": lambda x, d: (
        TABLE[(x > 0).long()],
        d.gather(1, x.argmax(2)),
        F.embedding(x.argmax(2), TABLE),
    ),
    "bag_of_words": lambda x, d: d.scatter_add(1, x.argmax(2), x[..., 0]),
    "assign_slices": lambda x, d: (
        assigned(x, (slice(None), slice(1, None)), x[:, :-1] * 2),
        assigned(x, (..., 0), d[:, :1]),
    ),
    "assign_masked": lambda x, d: (assigned(x, x > 0, 0.5), assigned(x, x[..., 0] > 0, TABLE[1])),
    "shaped_as": lambda x, d: (
        d[:, None].expand_as(x).sum(1),
        torch.broadcast_tensors(d[:, None], x)[0].sum(1),
        TABLE[: x.size(1)].repeat(len(d), 1, 1).view_as(x).sum(1),
    ),
    "attention_sink": lambda x, d: torch.cat([x @ x.mT, d[:, None, :1].expand(-1, x.size(1), -1)], 2).softmax(
        2
    )[..., :-1],
    "triangles": lambda x, d: ((x @ x.mT).tril(-1), x.triu()),
    "scores": lambda x, d: [
        f(x @ x[:, 1:].mT)
        for f in (
            lambda s: s.sum(1),
            lambda s: s.softmax(1),
            lambda s: s[:, :2, 1:],
            lambda s: s.flip(2).cumsum(2),
        )
    ],
    "losses": lambda x, d: (
        F.mse_loss(x, x.sin(), reduction="none"),
        F.cross_entropy(x.mT, x.argmin(2), reduction="none"),
    ),
}
RULES_WITHOUT_EMPTY = {
    "interleaved": lambda x, d: [
        f(torch.stack([x, x.sin()], 1).transpose(1, 2).reshape(len(x), 2 * x.size(1), 4))
        for f in (
            lambda z: z[:, 1::2] + x,
            lambda z: z.cumsum(1) * z,
            lambda z: z.flip(1),
            lambda z: z[:, [-1, 1, -2]],
        )
    ],
    "moments": lambda x, d: (
        x.mean(1),
        x.var(1, correction=0),
        x.std((1, 2)),
        x.mT.mean(-1),
        (x @ x.mT).mean(2),
    ),
    "extrema": lambda x, d: (
        x.amax(1),
        x.amin((1, 2)),
        *x.max(1),
        x.argmin(1),
        *(x @ x.mT).max(2),
        x.round().amax((1, 2)),
    ),
    "rows": lambda x, d: (
        x[:, 0],
        x[:, -1, 1:],
        x[:, [-1, 0]],
        x.mT[..., -1],
        (x @ x.mT)[:, 0],
        (x @ x.mT)[:, :, -1],
    ),
    "gather_rows": lambda x, d: (
        x.gather(1, x.argmax(1, keepdim=True)),
        x.index_select(1, torch.tensor([0])),
    ),
    "assign_rows": lambda x, d: (assigned(x, (slice(None), 0), d), assigned(x, (slice(None), -1, 2), 7.0)),
    "long_tail": lambda x, d: (
        x.median(1).values,
        x.topk(1, 1).values,
        torch.fft.rfft(x, dim=1),
        x.diff(dim=1),
        (x @ x.mT).sort(2).values,
    ),
    "pooling": lambda x, d: (
        F.adaptive_avg_pool1d(x.mT, 2),
        F.max_pool1d(x.mT, 3, 2, 1),
        F.interpolate(x.mT, scale_factor=1.5),
    ),
    "distributions": lambda x, d: torch.distributions.Categorical(logits=x).log_prob(x.argmin(2)),
    "group_norm": lambda x, d: F.group_norm(x.mT, 2, TABLE[0], TABLE[1]),
    "pick_a_row": lambda x, d: F.cross_entropy(
        x[..., 0], x[..., 1].argmax(1), reduction="none", label_smoothing=0.1
    ),
    "grouped_heads": lambda x, d: attend(x, x[:, -2:, :2], enable_gqa=True, scale=0.3),
    "learned_bias": lambda x, d: attend(x, x, attn_mask=(d[:, :2, None, None] * TABLE[: x.size(1), 0])),
    "jagged_key_mask": lambda x, d: attend(
        x, x, attn_mask=(x[..., 0] >= x[:, :1, 0].amax(1, True))[:, None, None]
    ),
    "jagged_bias": lambda x, d: attend(x, x, attn_mask=(x @ x.mT)[:, None]),
    "dense_keys": lambda x, d: attend(x, d[:, None] * TABLE[:3]),
}
ALL_RULES = {**RULES_WITH_EMPTY, **RULES_WITHOUT_EMPTY}


def run(function, lengths, max_length=None):
    torch.manual_seed(0)
    dense = torch.randn(len(lengths), 4, dtype=torch.float64, requires_grad=True)
    assert_as_alone(function, sequences(lengths, 4), dense=[dense], max_length=max_length)


@pytest.mark.parametrize(
    ("lengths", "max_length"),
    [([2, 5, 1], None), ([4, 1, 3, 2], None), ([3, 2], 7), ([3], None), ([2], 4), ([1, 1], None)],
    ids=str,
)
@pytest.mark.parametrize("name", ALL_RULES)
def test_rule(name, lengths, max_length):
    run(ALL_RULES[name], lengths, max_length)


@pytest.mark.parametrize("lengths", [[0, 3, 0, 2], [0, 1, 0, 1], [0, 0]], ids=str)
@pytest.mark.parametrize("name", RULES_WITH_EMPTY)
def test_rule_with_empty_sequences(name, lengths):
    run(RULES_WITH_EMPTY[name], lengths)


@pytest.mark.parametrize("name", KERNEL_RULES)
def test_rule_on_each_backend(name, device, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", TABLE.to(device, torch.float32))
    dense = torch.randn(4, 4, device=device, requires_grad=True)
    rows = sequences([3, 0, 9, 1], 4, dtype=torch.float32, device=device)
    assert_as_alone(KERNEL_RULES[name], rows, dense=[dense], rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ALL_RULES)
def test_rule_on_a_gpu(name, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", TABLE.cuda())
    with torch.device("cuda"):
        dense = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
        assert_as_alone(ALL_RULES[name], sequences([2, 5, 1], 4, device="cuda"), dense=[dense])


# Each gives the sequences of the result from those of x.
BATCH_RULES = {
    "slice": (lambda x: x[1:], lambda s: s[1:]),
    "step": (lambda x: x[::2], lambda s: s[::2]),
    "nothing": (lambda x: x[2:2], lambda s: []),
    "index_select": (
        lambda x: x.index_select(0, torch.tensor([2, 0, 2], dtype=torch.int32, device=x.device)),
        lambda s: [s[2], s[0], s[2]],
    ),
    "list": (lambda x: x[[-1, 0]], lambda s: [s[-1], s[0]]),
    "boolean": (lambda x: x[x.lengths() > 1], lambda s: [each for each in s if len(each) > 1]),
    "cat": (lambda x: torch.cat([x, x[:1, :1], x]), lambda s: [*s, s[0][:1], *s]),
    "split": (lambda x: x.split(3)[1], lambda s: s[3:]),
    "chunk": (lambda x: x.chunk(2)[0], lambda s: s[:2]),
    "flip": (lambda x: x.flip(0), lambda s: s[::-1]),
    "roll": (lambda x: x.roll(1, 0), lambda s: [s[-1], *s[:-1]]),
    "repeat": (lambda x: x.repeat(2, 1, 1), lambda s: s * 2),
    "beams": (lambda x: x.repeat_interleave(2, 0), lambda s: [each for each in s for _ in range(2)]),
    "transposed": (lambda x: x.transpose(0, 1)[:, 1:3].transpose(0, 1), lambda s: s[1:3]),
}


@pytest.mark.parametrize("name", BATCH_RULES)
def test_batch_rule(name, device):
    rows = sequences([2, 0, 3, 1], 4, dtype=torch.float32, device=device)
    function, oracle = BATCH_RULES[name]
    found, expected = list(function(JaggedTensor(rows)).unbind()), oracle(rows)
    assert_close(found, expected)
    if expected:
        assert_same_gradients(*(torch.cat(each).sin().sum() for each in (found, expected)), rows)


# Each gives from x what it gives from the real rows as one sequence.
WHOLE_BATCH_RULES = {
    "totals": lambda x: (
        x.sum(),
        x.mean(),
        x.var(),
        x.max(),
        x.norm(),
        x.median(),
        x.sum((0, 1)),
        x.std((0, 1), keepdim=True),
    ),
    "tokens": lambda x: (
        x.view(-1, 4).mean(0),
        x.view(-1, 4).T @ x.view(-1, 4),
        x.flatten().topk(3).values,
        x.sum() / x.numel(),
    ),
    "losses": lambda x: (
        F.mse_loss(x, x.cos()),
        F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), pos_weight=TABLE[15]),
    ),
    "class_losses": lambda x: (
        F.cross_entropy(x.view(-1, 4), x.argmin(2).view(-1), ignore_index=2),
        F.nll_loss(x.mT, x.argmax(2)),
    ),
    "batch_norm": lambda x: F.batch_norm(x.mT, None, None, TABLE[0], training=True).mT.sin().sum((0, 1)),
    "selection": lambda x: (x[x > 0], x[x[..., 0] > 0], x.masked_select(x < 0), x.mT[x.mT > 0].sort().values),
    "counts": lambda x: (x.argmax(2).view(-1).bincount(), x.detach().histc(5), x.argmin(2).unique()),
}


@pytest.mark.parametrize("name", WHOLE_BATCH_RULES)
def test_whole_batch_rule(name):
    rows = sequences([2, 0, 5, 1], 4)
    found, expected = (WHOLE_BATCH_RULES[name](each) for each in (JaggedTensor(rows), torch.cat(rows)[None]))
    assert_close(found, expected)
    if name != "counts":
        assert_same_gradients(*(sum(part.sin().sum() for part in each) for each in (found, expected)), rows)


def test_indices_are_padded_coordinates():
    x = JaggedTensor([[1, 9], [3], [0, 5, 6]])
    assert x.argmax().item() == 1
    assert x.view(-1).argsort().values().tolist() == [6, 0, 3, 7, 8, 1]
    assert x.view(-1)[torch.tensor([3, 8])].tolist() == [3, 6]
    assert x.nonzero().tolist() == x.to_padded().nonzero().tolist()
    assert x.T.nonzero().tolist() == x.to_padded().T.nonzero().tolist()
    with pytest.raises(IndexError, match="sequence 1"):
        x.view(-1)[torch.tensor([4])]


def test_an_index_that_spans_the_ragged_dim_gives_a_jagged_result():
    x = JaggedTensor([[1, 2], [3], [4, 5, 6]])
    assert x[torch.tensor([[2], [1]]), torch.arange(3)].tolist() == [[4, 5, 6], [3]]
    assert x[:, torch.arange(3)].tolist() == x.tolist()
    with pytest.raises(IndexError, match="sequence 1"):
        x[:, 1]


def test_reducing_the_batch_dim_counts_the_sequences_that_have_each_position():
    x = JaggedTensor([[1.0, 2], [3], [5, 6, 7]])
    assert x.sum(0).tolist() == [9, 8, 7]
    assert x.mean(0).tolist() == [3, 4, 7]
    assert x.amin(0).tolist() == [1, 2, 7]


def test_an_empty_sequence_reduces_to_the_identity():
    x = JaggedTensor([[], [1.0, 3]])
    assert (x.sum(1).tolist(), x.prod(1).tolist(), x.amax(1).tolist()) == ([0, 4], [1, 3], [-torch.inf, 3])
    assert x.long().amax(1)[0] == torch.iinfo(torch.int64).min
    assert x.mean(1).isnan().tolist() == [True, False]
    with pytest.raises(IndexError, match="empty sequence"):
        x.argmax(1)


def test_the_result_takes_the_larger_max_length():
    x = JaggedTensor([[1.0, 2], [3]])
    wider = JaggedTensor(x.unbind(), max_length=5)
    assert torch.broadcast_tensors(x, wider)[0].shape == (x + wider).shape == (wider * x).shape == (2, 5)
    assert (x[..., None] @ wider[:, None] + wider[..., None] @ x[:, None]).shape == (2, 5, 5)


def test_dropout_drops_real_elements_independently():
    x = JaggedTensor([torch.ones(3000), torch.ones(1000)], requires_grad=True)
    dropped = F.dropout(x, 0.25)
    dropped.sum().backward()
    assert_close(dropped.values().unique(), torch.tensor([0, 4 / 3]))
    assert abs(dropped.mean().item() - 1) < 0.05
    assert torch.equal(x.grad, dropped)
    assert F.dropout(x, 0.25, training=False) is x


def test_a_view_takes_rows_in_groups_that_divide_every_length():
    def grouped(x):
        pairs = x.view(len(x), x.size(1) // 2, 2, 4)
        return x.reshape(len(x), -1, 8), pairs.sum(2), x.mT.reshape(len(x), 4, -1, 2), x.unflatten(1, (-1, 2))

    assert_as_alone(grouped, sequences([4, 8, 2], 4))
    with pytest.raises(RuntimeError, match="does not divide the length of sequence 1"):
        JaggedTensor(sequences([4, 3], 4)).view(2, 2, 8)
    with pytest.raises(NotImplementedError, match="cuts through"):
        JaggedTensor(sequences([4, 2], 4)).view(2, 2, -1, 4)


def test_a_single_row_must_exist_to_broadcast():
    with pytest.raises(ValueError, match="sequence 1 has no rows in one batch"):
        JaggedTensor([[1.0, 2], [3]]) + JaggedTensor([[1.0], []])


def test_interleaved_tokens_attend_and_part_again():
    def decide(states, actions):
        tokens = torch.stack([states, actions], 1).permute(0, 2, 1, 3).reshape(len(states), -1, 4)
        tokens = tokens + attend(tokens, tokens, is_causal=True).transpose(1, 2).flatten(2)
        return tokens.reshape(len(states), states.size(1), 2, 4).permute(0, 2, 1, 3)[:, 1] + states

    assert_as_alone(decide, sequences([3, 5, 1], 4), sequences([3, 5, 1], 4))


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_torch_s_causal_biases(bias):
    def causal(q, k):
        return F.scaled_dot_product_attention(q[:, None], k[:, None], k[:, None], bias(q.size(1), k.size(1)))

    assert_as_alone(causal, sequences([2, 4, 1], 4), sequences([5, 4, 3], 4))


def test_losses_that_divide_by_a_size_count_real_rows():
    rows, targets = sequences([3, 5, 1], 4), [each.sigmoid().detach() for each in sequences([3, 5, 1], 4)]
    x, target = JaggedTensor(rows), JaggedTensor(targets)
    for width in (4, 2):
        found = F.kl_div(x.view(-1, width), target.view(-1, width), reduction="batchmean")
        assert_close(
            found, F.kl_div(*(each.values().view(-1, width) for each in (x, target)), reduction="batchmean")
        )
    assert_close(F.kl_div(x, target, reduction="batchmean"), F.kl_div(x, target, reduction="sum") / 3)
    loss = functools.partial(F.multilabel_soft_margin_loss, reduction="none")
    assert_as_alone(lambda x, y: (loss(x[..., 0], y[..., 0]), loss(x, y, TABLE[0])), rows, targets)


@pytest.mark.parametrize("layer", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
def test_a_model_may_pack_its_batch(layer):
    rnn = layer(4, 3, bidirectional=True).double()

    def run(x):
        lengths = x.lengths() if isinstance(x, JaggedTensor) else [x.size(1)]
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return torch.nn.utils.rnn.pad_packed_sequence(rnn(packed)[0], batch_first=True)[0].sum(1)

    assert_as_alone(run, sequences([3, 5, 1, 3], 4), parameters=list(rnn.parameters()))


def test_einsum_follows_autocast():
    x = JaggedTensor(sequences([3, 5], 4, dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        for equation in ("bid,bjd->bij", "bid,bie->bde", "bid,bid->bid"):
            found, dense = (torch.einsum(equation, each.bfloat16(), each) for each in (x, x[1][None]))
            assert_close(found[1], dense[0])


def test_the_scores_of_one_sequence_with_merged_heads_change_in_place():
    def scores(x):
        q = (x * 1).view(1, -1, 2, 2).transpose(1, 2).reshape(2, -1, 2)
        return (q @ q.mT).mul_(2).sum().view(1)

    assert_as_alone(scores, sequences([3], 4), max_length=6)


def test_each_sequence_is_a_bag():
    tokens = [torch.tensor([1, 2, 2]), torch.tensor([5])]
    assert_close(
        F.embedding_bag(JaggedTensor(tokens), TABLE), torch.stack([TABLE[each].mean(0) for each in tokens])
    )


def test_every_rule_names_an_op():
    for name in RULES:
        namespace, _, rest = name.rpartition("::")
        op, _, overload = rest.partition(".")
        assert hasattr(getattr(getattr(torch.ops, namespace or "aten"), op), overload or "overloads"), name


def test_assigning_rows_that_a_mask_chose_from_the_padding_names_the_cause():
    ids, chosen = JaggedTensor([[1], [1, 2, 3]]), torch.ones(2, 3, dtype=torch.bool)
    with pytest.raises(ValueError, match="selects 4 real rows, but 6 were given"):
        ids[chosen] = torch.zeros(2, 3, dtype=torch.int64)[chosen]


def test_softmax_over_a_merged_dim_is_spoilt_by_infinity_as_a_dense_one_is():
    rows = sequences([2, 1], 2, grad=False)
    rows[0][0, 0] = torch.inf
    assert_as_alone(lambda x: (x.flatten(1).softmax(1), x.flatten(1).log_softmax(1)), rows)


def test_a_change_to_a_selection_is_caught_after_one_to_the_batch():
    x = JaggedTensor([[1.0, 2], [3]])
    first = x[:, 0]
    x.add_(1)
    first.zero_()
    with pytest.raises(RuntimeError, match="is a copy"):
        x * 1
