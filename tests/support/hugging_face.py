"""Tiny random Hugging Face models, and their comparison with each sequence alone."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.alone import assert_same_gradients, part

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_WIDE = {"intermediate_size": 24}
_GROUPED = {**_WIDE, "num_key_value_heads": 1}
_T5 = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0}
_BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "decoder_start_token_id": 2,
}
CONFIGS = {
    "bert": _WIDE,
    "distilbert": {"hidden_dim": 24},
    "roberta": _WIDE,
    "mpnet": _WIDE,
    "gpt2": {},
    "llama": _GROUPED,
    "t5": _T5,
    "albert": {**_WIDE, "embedding_size": 8},
    "electra": {**_WIDE, "embedding_size": 8},
    "deberta-v2": {
        **_WIDE,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
    },
    "modernbert": {**_WIDE, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "roformer": _WIDE,
    "esm": {**_WIDE, "position_embedding_type": "rotary"},
    "mistral": {**_GROUPED, "sliding_window": 3},
    "qwen3": {**_GROUPED, "head_dim": 8},
    "gemma2": {**_GROUPED, "head_dim": 8, "sliding_window": 3},
    "phi": _WIDE,
    "phi3": _GROUPED,
    "gpt_neox": _WIDE,
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "bloom": {},
    "falcon": {},
    "gpt_bigcode": {},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "qwen2_moe": {
        **_GROUPED,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "bart": _BART,
}


def build(head, kind, attention, **changes):
    """Without dropout, so that train mode too can be compared."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **{**_SIZES, **CONFIGS[kind], **changes})
    for name, value in config.to_dict().items():
        if "drop" in name and (value is None or isinstance(value, float)):
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        # At the default scale, attention is nearly uniform and would hide a wrong mask.
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def padded(sequences, value=0, side="right"):
    return pad_sequence(sequences, batch_first=True, padding_value=value, padding_side=side)


def masks(kind, tokens):
    ones = [torch.ones_like(each) for each in tokens]
    return {
        "none": {},
        "jagged": {"attention_mask": JaggedTensor(ones)},
        "dense": {"attention_mask": padded(ones)},
    }[kind]


def assert_model_as_alone(model, batch, rows, counts=None, **options):
    """`batch` and each of `rows` are the model's inputs. With labels, `counts` weights the losses."""
    result = model(**batch, **options)
    found = expected = 0
    for i, row in enumerate(rows):
        alone = model(**{name: each[None] for name, each in row.items()}, **options)
        for name in ("last_hidden_state", "pooler_output", "logits"):
            if alone.get(name) is not None:
                piece, weights = part(result[name], i), torch.randn_like(alone[name])
                assert_close(piece, alone[name], rtol=1e-4, atol=1e-4)
                if counts is None:
                    found, expected = (
                        found + (piece * weights).sum(),
                        expected + (alone[name] * weights).sum(),
                    )
        if counts is not None:
            found, expected = result.loss, expected + alone.loss * counts[i] / sum(counts)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(found, expected, list(model.parameters()), rtol=1e-3, atol=1e-3)
