"""From a dataset to jagged batches, with torch's DataLoader."""

from njt.data.collation import collate
from njt.data.sampler import TokenBudgetSampler

__all__ = ["TokenBudgetSampler", "collate"]
