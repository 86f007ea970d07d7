import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from njt_kernels.backends import backend
from njt_kernels.ops.attention import attention, attention_backward
from tests.support.attention import Case

OTHER_LENGTHS = (5, 2, 18, 0, 1, 19)


@pytest.fixture
def small(device, tiles):
    """The device, with tiles so small that the tests' sequences cross them."""
    tiles("reference.attention_blocks", MAX_SCORES=1200)
    tiles("numba.attention", KEYS_IN_TILE=8)
    if device.type == "cpu":
        tiles("triton.attention_configs", FORCED=(16, 16, 4, 1))
    return device


@pytest.mark.parametrize(
    ("dtype", "heads", "widths"),
    [
        (torch.float32, (1, 1), (4, 4)),
        (torch.float32, (4, 2), (20, 7)),
        (torch.float32, (1, 1), (256, 256)),
        (torch.float32, (1, 1), (300, 1)),
        (torch.float64, (2, 1), (5, 5)),
        (torch.float16, (2, 2), (80, 80)),
        (torch.bfloat16, (2, 1), (64, 64)),
        (torch.bfloat16, (1, 1), (192, 128)),
    ],
)
def test_dtypes_heads_and_widths(small, dtype, heads, widths):
    Case(small, dtype=dtype, heads=heads, widths=widths, scale=widths[0] ** -0.5).check()


@pytest.mark.parametrize("align_end", [False, True])
@pytest.mark.parametrize(
    ("left", "right"), [(None, None), (None, 0), (2, 0), (3, None), (-2, 4), (1, -2), (2**62, 2**62)]
)
def test_windows_with_other_key_lengths(small, left, right, align_end):
    Case(small, k_lengths=OTHER_LENGTHS, heads=(1, 1), left=left, right=right, align_end=align_end).check()


@pytest.mark.parametrize("right", [None, 0])
def test_default_tiles_on_a_long_sequence_among_short_ones(device, right):
    Case(device, (2, 150, 1, 70), heads=(1, 1), right=right).check()


@pytest.mark.parametrize("lengths", [((1, 1, 0, 1), (40, 3, 7, 30)), ((40, 3, 7, 30), (1, 2, 0, 1))])
def test_one_side_much_shorter(small, lengths):
    Case(small, *lengths, right=0, align_end=True).check()


@pytest.mark.parametrize("scale", [0.0, -0.4])
def test_any_scale(small, scale):
    Case(small, (5, 3), right=0, scale=scale).check()


def poisoned_bias(case, shape):
    """A random bias, with NaN in every entry that no sequence reaches."""
    case.bias = (
        torch.randn(shape[::-1], device=case.device).permute(*range(len(shape))[::-1]).requires_grad_()
    )
    q_offsets, k_offsets = case.q_offsets.tolist(), case.k_offsets.tolist()
    masks = [
        case.mask(i, slice(*q_offsets[i : i + 2]), slice(*k_offsets[i : i + 2])).sum()
        for i in range(len(case.q_lengths))
    ]
    (reached,) = torch.autograd.grad(sum(masks), case.bias)
    return case.bias.detach().masked_fill_(reached == 0, math.nan)


BIAS_SHAPES = [
    ("dense", (1, 2, 21, 19)),
    ("dense", (6, 1, 24, 23)),
    ("dense", (6, 1, 1, 19)),
    ("dense", (6, 2, 21, 1)),
    ("query", (36, 2, 20)),
    ("query", (36, 1, 1)),
    ("key", (45, 2, 21)),
    ("key", (45, 1, 1)),
]


@pytest.mark.parametrize(("layout", "shape"), BIAS_SHAPES)
def test_learned_bias(small, layout, shape):
    case = Case(small, k_lengths=OTHER_LENGTHS, layout=layout)
    case.bias = poisoned_bias(case, shape).requires_grad_()
    case.check()


@pytest.mark.parametrize(("layout", "shape"), BIAS_SHAPES[1::2])
def test_boolean_bias_with_a_window(small, layout, shape):
    bias = torch.rand(shape, device=small) < 0.6
    Case(small, k_lengths=OTHER_LENGTHS, bias=bias, layout=layout, right=1, align_end=True).check()


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min])
def test_bias_that_covers_whole_rows(small, low, learned):
    bias = torch.zeros(1, 1, 21, 21, device=small)
    bias[..., 1, :] = bias[..., 4:, :17] = low
    Case(small, heads=(1, 1), bias=bias.requires_grad_(learned)).check()


@pytest.mark.parametrize(
    ("dtype", "bias_dtype"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float64)]
)
def test_expanded_bias_of_another_dtype(small, dtype, bias_dtype):
    bias = torch.randn(1, 1, 9, 9).to(small, bias_dtype).expand(2, 2, 9, 9).requires_grad_()
    Case(small, (9, 4), dtype=dtype, bias=bias).check()


def test_deterministic_bias_gradient(small):
    case = Case(small, bias=torch.randn(1, 2, 21, 21, device=small, requires_grad=True))
    torch.use_deterministic_algorithms(True)
    try:
        case.check()
        assert torch.equal(case.run()[-1], case.run()[-1])
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("layout", ["fused", "heads first", "columns first", "expanded"])
def test_strides(small, layout):
    case = Case(small, (3, 18), heads=(2, 2))
    for name in "q", "k", "v", "grad":
        x = getattr(case, name)
        strided = {
            "fused": torch.cat([x, x[..., :3], x], 2)[..., 19:],
            "heads first": x.transpose(0, 1).contiguous().transpose(0, 1),
            "columns first": x.mT.contiguous().mT,
            "expanded": x[:1].expand_as(x) if name == "grad" else x[:, :1].expand_as(x),
        }
        setattr(case, name, strided[layout])
    case.check()


@pytest.mark.parametrize(
    "lengths", [((), None), ((0, 0), None), ((0, 0), (2, 1)), ((2, 1), (0, 0)), ((2, 0), (0, 3))]
)
def test_nothing_to_see_gives_zeros(device, lengths):
    case = Case(device, *lengths)
    out, logsumexp, *grads = case.run()
    assert [x.shape for x in (out, *grads)] == [x.shape for x in (case.grad, case.q, case.k, case.v)]
    assert not any(x.any() for x in (out, logsumexp, *grads))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "grad"])
def test_a_bad_value_stays_in_its_sequence(small, name, poison):
    bias = torch.randn(15, 1, 5, device=small, requires_grad=True) if poison == math.inf else None
    case = Case(small, (3, 4, 5, 3), heads=(1, 1), bias=bias, layout="query")
    clean = case.run()
    getattr(case, name).detach()[6] = poison
    others = [0, 1, 2, *range(7, 15)]
    spoilt = case.run()
    assert not all(x.isfinite().all() for x in spoilt)
    for index, (actual, expected) in enumerate(zip(spoilt, clean, strict=True)):
        rows = (slice(None), others) if index == 1 else others
        torch.testing.assert_close(actual[rows], expected[rows])


def test_dropout_is_the_same_on_every_backend(small):
    case = Case(small, k_lengths=OTHER_LENGTHS, dropout=0.3, right=3)
    actual = case.run()
    with backend("reference"):
        torch.testing.assert_close(actual, case.run(), atol=2e-5, rtol=2e-5)


def test_dropout_of_one_gives_zeros(small):
    out, _, *grads = Case(small, (3, 5), dropout=1.0).run()
    assert not any(x.any() for x in (out, *grads))


def test_dropout_draws_are_fair_and_independent():
    case = Case(torch.device("cpu"), (128, 128), widths=(1, 128), dropout=0.25, scale=0.0)
    case.v = torch.eye(128).repeat(2, 1)[:, None]
    draws = []
    for case.seed in 1, 2, 1 + 2**32:
        draws.append(attention(*case.arguments())[0] * 128 * 0.75)
    kept = torch.stack(draws).view(3, 2, 128, 2, 128)
    torch.testing.assert_close(kept, kept.round())
    assert abs(kept.mean() - 0.75) < 0.005
    for dim in range(5):
        assert abs(((kept - 0.75) * (kept.roll(1, dim) - 0.75)).mean()) < 0.003


def test_gradients_with_dropout_match_finite_differences():
    bias = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    case = Case(torch.device("cpu"), (3, 2), widths=(2, 3), dtype=torch.float64, bias=bias, dropout=0.4)
    rest = case.arguments()
    assert torch.autograd.gradcheck(
        lambda q, k, v, b: attention(q, k, v, *rest[3:7], b, *rest[8:])[0], case.leaves()
    )


def test_loose_bounds_and_foreign_offsets_change_nothing(small):
    case = Case(small, (3, 9), right=0)
    expected = case.run()
    case.max_q = case.max_k = 2**40
    case.q_offsets, case.k_offsets = case.q_offsets.clone(), case.k_offsets.clone()
    torch.testing.assert_close(case.run(), expected)


def test_one_cache_serves_other_keys_and_windows(small):
    first = Case(small, (3, 4), (2, 5))
    first.check()
    for case in Case(small, (3, 4), (5, 2)), Case(small, (3, 4), (2, 5), right=0):
        case.q_offsets = first.q_offsets
        case.k_offsets = first.k_offsets if case.k_lengths == first.k_lengths else case.k_offsets
        case.check()


def test_inference_mode_and_autocast_change_nothing(small):
    case = Case(small, (3, 4), widths=(8, 4))
    with torch.inference_mode(), torch.autocast(small.type, torch.bfloat16):
        actual = attention(*case.arguments())
    torch.testing.assert_close(actual, case.run()[:2], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_q": 20}, "max_q is 20, but the longest sequence has 21 rows"),
        ({"max_k": 0}, "max_k is 0"),
        ({"k_offsets": torch.tensor([0, 18, 36])}, "equally many offsets"),
        ({"q_offsets": torch.tensor([0, 3, 2, 24, 25, 27, 36])}, "must not decrease"),
        ({"q": torch.zeros(36, 2, 8)}, "equally wide"),
        ({"q": torch.zeros(36, 16)}, "rows, heads, width"),
        ({"v": torch.zeros(35, 1, 16)}, "same rows and heads"),
        ({"k": torch.zeros(36, 3, 16), "v": torch.zeros(36, 3, 16)}, "multiple"),
        ({"v": torch.zeros(36, 1, 16).double()}, "share a floating dtype"),
        ({"bias": torch.zeros(1, 1, 20, 21)}, "a dense bias must be"),
        ({"bias": torch.zeros(1, 1, 21), "layout": "key"}, "a key bias must be"),
        ({"bias": torch.zeros(1, 1, 1, 1).long()}, "boolean or floating"),
        ({"bias": torch.zeros(1, 1, 1, 1), "layout": "rows"}, "bias_layout"),
        ({"dropout": 1.5}, "between 0 and 1"),
        ({"dropout": 0.5, "seed": 0.5}, "needs a seed"),
    ],
)
def test_bad_arguments(change, message):
    case = Case(torch.device("cpu"))
    vars(case).update(change)
    with pytest.raises(ValueError, match=message):
        attention(*case.arguments())


def test_second_derivative_raises():
    case = Case(torch.device("cpu"))
    q, *_ = case.leaves()
    (dq,) = torch.autograd.grad(attention(*case.arguments())[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def test_opcheck():
    case = Case(torch.device("cpu"), (3, 4), (5, 2), bias=torch.randn(1, 2, 4, 5), dropout=0.2, right=1)
    torch.library.opcheck(
        attention_backward.op, (case.grad, *attention(*case.arguments()), True, *case.arguments())
    )
    case.bias.requires_grad_()
    case.leaves()
    torch.library.opcheck(attention.op, case.arguments())


def test_meta_device():
    arguments = [
        x.to("meta") if torch.is_tensor(x) else x
        for x in Case(torch.device("cpu"), widths=(8, 4)).arguments()
    ]
    assert [x.shape for x in attention(*arguments)] == [(36, 2, 4), (2, 36)]


def test_flops_count_real_pairs():
    case = Case(torch.device("cpu"), (3, 4), (5, 2), widths=(8, 4))
    case.leaves()
    with FlopCounterMode(display=False) as counter:
        attention(*case.arguments())[0].sum().backward()
    pairs = 2 * (3 * 5 + 4 * 2)
    assert counter.get_flop_counts()["Global"] == {
        torch.ops.njt.attention: 2 * pairs * (8 + 4),
        torch.ops.njt.attention_backward: 2 * pairs * (3 * 8 + 2 * 4),
    }


@pytest.mark.parametrize("name", ["q", "k", "v", "grad"])
def test_memory_that_starts_in_mid_element(name):
    case = Case(torch.device("cpu"))
    tensor = getattr(case, name)
    shifted = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    setattr(case, name, shifted.view(tensor.shape).copy_(tensor))
    case.check()
