"""torch.nn's own transformer modules, unmodified."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from njt import JaggedTensor
from tests.support.alone import assert_as_alone, sequences

LENGTHS, OTHER_LENGTHS = [3, 1, 5, 2], [2, 6, 1, 4]
OPTIONS = {"dropout": 0.0, "dtype": torch.float64}

pytestmark = [
    pytest.mark.parametrize("batch_first", [True, False]),
    pytest.mark.parametrize("training", [True, False]),
]


def causal(x):
    return nn.Transformer.generate_square_subsequent_mask(x.size(1), dtype=x.dtype)


def padding_mask(x, kind):
    """What a user would pass. Each sequence alone has no padding."""
    if kind == "none" or not isinstance(x, JaggedTensor):
        return None
    return {"dense": ~x.mask(), "jagged": x.positions() < 0}[kind]


def ordered(x, batch_first):
    return x if batch_first else x.transpose(0, 1)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padding", ["none", "dense", "jagged"])
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_multihead_attention(kind, padding, need_weights, batch_first, training):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first, **OPTIONS).train(training)

    def run(x, memory):
        keys = memory if kind == "cross" else x
        q = ordered(x, batch_first)
        k = ordered(keys, batch_first) if kind == "cross" else q
        mask = causal(x).isinf() if kind == "causal" else None
        out, weights = attention(q, k, k, padding_mask(keys, padding), need_weights, mask)
        return [ordered(out, batch_first), *([weights] if need_weights else [])]

    assert_as_alone(
        run, sequences(LENGTHS, 8), sequences(OTHER_LENGTHS, 8), parameters=attention.parameters()
    )


@pytest.mark.parametrize("lengths", [[3], [1, 1], [2, 2], [8, 1, 2, 3, 4, 5, 6, 7]], ids=str)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_where_sizes_coincide(lengths, need_weights, batch_first, training):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first, **OPTIONS).train(training)

    def run(x):
        q = ordered(x, batch_first)
        return ordered(attention(q, q, q, padding_mask(x, "dense"), need_weights)[0], batch_first)

    assert_as_alone(run, sequences(lengths, 8), parameters=attention.parameters())


@pytest.mark.parametrize("padding", ["none", "dense", "jagged"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_encoder(is_causal, padding, batch_first, training):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first, **OPTIONS)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).train(training)

    def run(x):
        mask = causal(x).isinf() if is_causal else None
        return ordered(encoder(ordered(x, batch_first), mask, padding_mask(x, padding)), batch_first)

    assert_as_alone(run, sequences(LENGTHS, 8), parameters=encoder.parameters())
    with torch.no_grad():
        assert_as_alone(run, sequences(LENGTHS, 8))


@pytest.mark.parametrize("padding", ["none", "dense"])
def test_decoder(padding, batch_first, training):
    layer = nn.TransformerDecoderLayer(8, 2, 12, norm_first=True, batch_first=batch_first, **OPTIONS)
    decoder = nn.TransformerDecoder(layer, 2).train(training)

    def run(x, memory):
        masks = {
            "tgt_key_padding_mask": padding_mask(x, padding),
            "memory_key_padding_mask": padding_mask(memory, padding),
        }
        out = decoder(ordered(x, batch_first), ordered(memory, batch_first), causal(x).isinf(), **masks)
        return ordered(out, batch_first)

    assert_as_alone(run, sequences(LENGTHS, 8), sequences(OTHER_LENGTHS, 8), parameters=decoder.parameters())


def test_a_left_padded_key_mask_raises(batch_first, training):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first, **OPTIONS).train(training)
    x = ordered(JaggedTensor(sequences(LENGTHS, 8)), batch_first)
    real = pad_sequence([torch.ones(n, dtype=torch.bool) for n in LENGTHS], True, padding_side="left")
    for need_weights in (False, True):
        with pytest.raises(ValueError, match="right-padded"):
            attention(x, x, x, ~real, need_weights)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, batch_first, training):
    layer = kind(8, 3, 2, batch_first=batch_first, bidirectional=True, dtype=torch.float64).train(training)

    def run(x):
        out, state = layer(ordered(x, batch_first))
        return ordered(out, batch_first), (state[0] if kind is nn.LSTM else state).transpose(0, 1)

    assert_as_alone(run, sequences(LENGTHS, 8), parameters=layer.parameters())
