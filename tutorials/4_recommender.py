"""A sequence recommender: histories from Parquet, target attention, FBGEMM-style ops and torch.export."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import njt
from njt import JaggedTensor

ITEMS, GENRES, WIDTH = 200, 20, 16
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def write_log(path, users=6000):
    """Made-up data: each user keeps to two genres, and clicks a candidate if it is in one of them."""
    tastes = torch.randint(GENRES, (users, 2))
    lengths = torch.empty(users).log_normal_(2.3, 0.8).long().clamp(2, 200).tolist()
    histories = [
        (taste[torch.randint(2, (n,))] + GENRES * torch.randint(ITEMS // GENRES, (n,))).tolist()
        for taste, n in zip(tastes, lengths, strict=True)
    ]
    genre = torch.where(torch.rand(users) < 0.5, tastes[:, 0], torch.randint(GENRES, (users,)))
    candidates = genre + GENRES * torch.randint(ITEMS // GENRES, (users,))
    clicked = (genre[:, None] == tastes).any(1)
    pq.write_table(
        pa.table({"history": histories, "candidate": candidates.numpy(), "clicked": clicked.numpy()}), path
    )


class Recommender(nn.Module):
    """Takes values and lengths, as a server would be sent them."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        nn.init.normal_(self.items.weight, std=0.1)
        self.score = nn.Linear(WIDTH, 1)

    def forward(self, values, lengths, candidates):
        history, target = self.items(JaggedTensor.from_lengths(values, lengths)), self.items(candidates)
        # One dense query for each user attends over that user's own history.
        interest = F.scaled_dot_product_attention(target[:, None], history, history)[:, 0]
        return self.score(interest * target)[:, 0]


with tempfile.TemporaryDirectory() as folder:
    write_log(Path(folder) / "log.parquet")
    table = pq.read_table(Path(folder) / "log.parquet")

# A list column is values and offsets already.
histories = njt.interop.from_arrow(table["history"]).to(device)
candidates, clicked = (
    torch.tensor(table[name].to_numpy(), device=device) for name in ("candidate", "clicked")
)
print(f"{len(histories)} users. Padded, {histories.numel() / histories.shape.numel():.0%} would be real.")

model = Recommender().to(device)
optimiser = torch.optim.Adam(model.parameters(), 1e-2)
for _ in trange(400, leave=False):
    users = torch.randint(5000, (256,))
    batch = histories[users]
    logits = model(batch.values(), batch.lengths(), candidates[users])
    F.binary_cross_entropy_with_logits(logits, clicked[users].float()).backward()
    optimiser.step()
    optimiser.zero_grad()

# FBGEMM's ops are there under their own names. This one keeps each held-out user's last 20 items.
held_out = histories[5000:]
starts = (held_out.lengths() - 20).clamp(min=0)
values, lengths = torch.ops.njt.jagged_slice(held_out.values(), held_out.lengths(), starts, 20)
assert torch.equal(values, held_out[:, -20:].values())

# The exported program takes any number of users, with histories of any length.
example = histories[:8].values(), histories[:8].lengths(), candidates[:8]
program = torch.export.export(model.eval(), example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 3)
logits = program.module()(values, lengths, candidates[5000:])
torch.testing.assert_close(logits, model(values, lengths, candidates[5000:]))
print(
    f"Accuracy of the exported model on held-out users: {((logits > 0) == clicked[5000:]).float().mean():.0%}"
)
