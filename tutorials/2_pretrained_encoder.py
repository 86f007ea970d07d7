"""Drop the padding from a pretrained encoder: embed paragraphs with all-MiniLM-L6-v2, both ways.

The model is not touched. The whole change is this:

    -batch = tokenizer(texts, truncation=True, padding=True, return_tensors="pt")
    -hidden = model(**batch).last_hidden_state
    -mask = batch["attention_mask"][..., None]
    -embeddings = (hidden * mask).sum(1) / mask.sum(1)
    +ids = JaggedTensor(tokenizer(texts, truncation=True)["input_ids"])
    +embeddings = model(ids).last_hidden_state.mean(1)
"""

import argparse
import itertools
import os
import random
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from njt import JaggedTensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The length that the model was trained on.
MAX_TOKENS = 256


def embed_padded(model, tokenizer, texts):
    batch = tokenizer(texts, truncation=True, max_length=MAX_TOKENS, padding=True, return_tensors="pt")
    batch = batch.to(model.device)
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def embed_jagged(model, tokenizer, texts):
    ids = tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    # No mask is needed: the mean is over each sequence's own tokens.
    return model(JaggedTensor(ids, device=model.device)).last_hidden_state.mean(1)


def paragraphs(text):
    """Blank lines separate paragraphs. A text with none has a paragraph on each line."""
    parts = re.split(r"\n\s*\n", text.strip())
    return [
        " ".join(each.split()) for each in (parts if len(parts) > 1 else text.splitlines()) if each.strip()
    ]


def python_documentation(count=256):
    found = sorted({each for each in paragraphs("\n\n".join(topics.values())) if len(each.split()) >= 5})
    return random.Random(0).sample(found, count)


def peak_memory(call, device):
    """The most bytes that tensors took up during the call, beyond those that were there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Keeps the profiler quiet.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def read_texts():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: Python's own documentation)")
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.batch_size < 1:
        parser.error("the batch size must be at least 1")
    try:
        texts = (
            paragraphs(arguments.file.read_text("utf-8-sig")) if arguments.file else python_documentation()
        )
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.file} as UTF-8 text: {error}")
    if not texts:
        parser.error(f"{arguments.file} has no text")
    return texts, arguments.batch_size


@torch.inference_mode()
def main():
    texts, size = read_texts()
    batches = [texts[start : start + size] for start in range(0, len(texts), size)]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModel.from_pretrained(MODEL).to(device).eval(),
    )

    lengths = [
        [len(ids) for ids in tokenizer(each, truncation=True, max_length=MAX_TOKENS)["input_ids"]]
        for each in batches
    ]
    real, slots = sum(map(sum, lengths)), [len(each) * max(each) for each in lengths]
    largest = batches[slots.index(max(slots))]
    print(f"{len(texts)} paragraphs, {real} tokens. Padded, {real / sum(slots):.0%} of the batches is real.")

    embeddings, seconds = {}, {}
    for name, embed in (("padded", embed_padded), ("jagged", embed_jagged)):
        # The first call compiles kernels, so it comes before the memory and the time are measured.
        embed(model, tokenizer, largest)
        memory = peak_memory(lambda: embed(model, tokenizer, largest), device)  # noqa: B023
        start = time.perf_counter()
        embeddings[name] = torch.cat(
            [embed(model, tokenizer, each).cpu() for each in tqdm(batches, name, leave=False)]
        )
        seconds[name] = time.perf_counter() - start
        print(f"{name}: {seconds[name]:6.2f} s, {memory / 1e6:5.0f} MB at the peak of the largest batch")

    difference = (embeddings["jagged"] - embeddings["padded"]).abs().max().item()
    speedup = seconds["padded"] / seconds["jagged"]
    print(f"{speedup:.1f}x faster. The embeddings differ by at most {difference:.1e}.")
    if not difference <= 1e-4:
        raise SystemExit("The embeddings disagree.")


if __name__ == "__main__":
    main()
