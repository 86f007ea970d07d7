"""Unmodified Hugging Face models give each sequence what they give it alone."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.alone import assert_same_gradients, ids
from tests.support.hugging_face import VOCABULARY, assert_model_as_alone, build, masks, padded

pytest.importorskip("transformers")

LENGTHS = [5, 2, 7, 3]
ATTENTION = pytest.mark.parametrize("attention", ["sdpa", "eager"])
MASKS = pytest.mark.parametrize("mask", ["none", "jagged", "dense"])
EAGER_ONLY = {"mpnet", "deberta-v2", "roformer", "gptj", "bloom"}


def with_attention(*kinds):
    pairs = [
        (kind, each)
        for kind in kinds
        for each in ("sdpa", "eager")
        if each == "eager" or kind not in EAGER_ONLY
    ]
    return pytest.mark.parametrize(("kind", "attention"), pairs)


@MASKS
@with_attention(
    "bert",
    "distilbert",
    "roberta",
    "mpnet",
    "albert",
    "electra",
    "deberta-v2",
    "modernbert",
    "roformer",
    "esm",
)
def test_encoder(kind, attention, mask):
    model, tokens = build("AutoModel", kind, attention), ids(LENGTHS, VOCABULARY)
    for training in (False, True):
        batch = {"input_ids": JaggedTensor(tokens), **masks(mask, tokens)}
        assert_model_as_alone(model.train(training), batch, [{"input_ids": each} for each in tokens])


@ATTENTION
@pytest.mark.parametrize("collect", [JaggedTensor, padded])
def test_token_types_and_masked_labels(attention, collect):
    model, tokens = build("AutoModelForMaskedLM", "bert", attention), ids(LENGTHS, VOCABULARY)
    types, labels = [each % 2 for each in tokens], ids(LENGTHS, VOCABULARY)
    for each in labels:
        each[0] = -100
    batch = {"input_ids": JaggedTensor(tokens), "token_type_ids": collect(types), "labels": collect(labels)}
    rows = [dict(zip(batch, row, strict=True)) for row in zip(tokens, types, labels, strict=True)]
    assert_model_as_alone(model, {**batch, **masks("dense", tokens)}, rows, [n - 1 for n in LENGTHS])


def assert_language_model(model, mask, dense_labels, **options):
    tokens = ids(LENGTHS, VOCABULARY)
    labels = padded(tokens, -100) if dense_labels else JaggedTensor(tokens)
    batch = {"input_ids": JaggedTensor(tokens), "labels": labels, **masks(mask, tokens)}
    rows = [{"input_ids": each, "labels": each} for each in tokens]
    assert_model_as_alone(model, batch, rows, [n - 1 for n in LENGTHS], **options)


@MASKS
@pytest.mark.parametrize("use_cache", [False, True])
@with_attention("gpt2", "llama")
def test_language_model(kind, attention, use_cache, mask):
    model = build("AutoModelForCausalLM", kind, attention)
    for training in (False, True):
        for dense_labels in (False, True):
            assert_language_model(model.train(training), mask, dense_labels, use_cache=use_cache)


@MASKS
@with_attention(
    *[
        "mistral",
        "qwen3",
        "gemma2",
        "phi",
        "phi3",
        "gpt_neox",
        "gptj",
        "opt",
        "bloom",
        "falcon",
        "gpt_bigcode",
        "mixtral",
        "qwen2_moe",
    ]
)
def test_other_language_models(kind, attention, mask):
    assert_language_model(build("AutoModelForCausalLM", kind, attention), mask, dense_labels=mask == "dense")


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_each_way_to_run_experts(experts):
    model = build("AutoModelForCausalLM", "mixtral", "sdpa")
    model.set_experts_implementation(experts)
    assert_language_model(model, "none", dense_labels=False)


@MASKS
@with_attention("llama", "gpt2", "bert", "roberta", "distilbert")
def test_classifier(kind, attention, mask):
    model = build("AutoModelForSequenceClassification", kind, attention, num_labels=3)
    tokens, labels = ids(LENGTHS, VOCABULARY), torch.tensor([0, 2, 1, 1])
    batch = {"input_ids": JaggedTensor(tokens), "labels": labels, **masks(mask, tokens)}
    rows = [{"input_ids": each, "labels": label} for each, label in zip(tokens, labels, strict=True)]
    assert_model_as_alone(model, batch, rows, [1] * 4)


@MASKS
@pytest.mark.parametrize("use_cache", [False, True])
@with_attention("t5", "bart")
def test_encoder_decoder(kind, attention, use_cache, mask):
    model = build("AutoModelForSeq2SeqLM", kind, attention)
    tokens, labels = ids(LENGTHS, VOCABULARY), ids([3, 6, 1, 4], VOCABULARY)
    rows = [{"input_ids": each, "labels": target} for each, target in zip(tokens, labels, strict=True)]
    for training in (False, True):
        batch = {"input_ids": JaggedTensor(tokens), "labels": JaggedTensor(labels), **masks(mask, tokens)}
        assert_model_as_alone(model.train(training), batch, rows, [3, 6, 1, 4], use_cache=use_cache)
    batch["labels"] = padded(labels, -100)
    expected = model(input_ids=padded(tokens, 1), labels=batch["labels"], **masks("dense", tokens))
    assert_close(model(**batch, use_cache=use_cache).loss, expected.loss)


@pytest.mark.parametrize("lengths", [[4], [1], [1, 1], [2, 2], [16, 1], [1, 2]], ids=str)
@with_attention("bert", "llama", "gpt2", "t5")
def test_sizes_that_coincide(kind, attention, lengths):
    model, tokens = build("AutoModel", kind, attention), ids(lengths, VOCABULARY)
    names = ["input_ids", "decoder_input_ids"] if kind == "t5" else ["input_ids"]
    batch = {**dict.fromkeys(names, JaggedTensor(tokens)), **masks("jagged", tokens)}
    assert_model_as_alone(model, batch, [dict.fromkeys(names, each) for each in tokens])


@with_attention("bert", "distilbert", "roberta", "mpnet", "gpt2", "llama", "t5")
def test_a_left_padded_mask_raises(kind, attention):
    model, tokens = build("AutoModel", kind, attention), ids(LENGTHS, VOCABULARY)
    mask = padded([torch.ones_like(each) for each in tokens], side="left")
    with pytest.raises(ValueError, match="right-padded"):
        (model.encoder if kind == "t5" else model)(input_ids=JaggedTensor(tokens), attention_mask=mask)


@MASKS
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_generate_matches_each_prompt_or_says_what_to_do(kind, use_cache, mask):
    model, tokens = build("AutoModelForCausalLM", kind, "sdpa").eval(), ids(LENGTHS, VOCABULARY)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "use_cache": use_cache}
    try:
        generated = model.generate(JaggedTensor(tokens), **masks(mask, tokens), **options)
    except (RuntimeError, ValueError) as error:
        assert "njt.append" in str(error) or "pass no mask" in str(error)
    else:
        assert generated.tolist() == [model.generate(each[None], **options)[0].tolist() for each in tokens]


@pytest.mark.parametrize(
    ("head", "kind"), [("AutoModelForMaskedLM", "bert"), ("AutoModelForCausalLM", "llama")]
)
def test_a_whole_model_compiles_once_with_no_graph_break(head, kind):
    torch.compiler.reset()
    model, counter = build(head, kind, "sdpa", num_hidden_layers=1), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for lengths in ([5, 2, 7], [3, 9], [4, 4, 4, 4], [1, 11, 6, 2, 8]):
        tokens = JaggedTensor(ids(lengths, VOCABULARY))
        found, expected = (each(input_ids=tokens, labels=tokens.clone()) for each in (compiled, model))
        assert_close(found.logits.values(), expected.logits.values(), rtol=1e-4, atol=1e-4)
        assert_same_gradients(found.loss, expected.loss, list(model.parameters()), rtol=1e-3, atol=1e-4)
    assert counter.frame_count == 1


def test_pretrained_distilgpt2():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = tokenizer(["Hello", "Padding wastes most of a batch of uneven texts.", "It need not."])[
        "input_ids"
    ]
    with torch.inference_mode():
        expected = [model(torch.tensor([each])).logits[0] for each in tokens]
        assert_close(list(model(JaggedTensor(tokens)).logits.unbind()), expected, rtol=1e-4, atol=1e-3)
