"""Where batched ads come from when [request][feature][ad] order becomes [feature][request][ad]."""

import torch
from torch import Tensor

from njt_kernels import checks
from njt_kernels.library import primitive
from njt_kernels.ops.offsets import check_integers, check_level


def _check(
    batch_offsets: Tensor,
    offsets: Tensor | None,
    reordered: Tensor | None,
    device: torch.device,
    ads: int,
    features: int,
    broadcast: bool,
    rows: int,
    total: int | None,
) -> None:
    op = "ad_ranges"
    check_level(op, batch_offsets)
    for name, size in (("ads", ads), ("features", features), ("rows", rows), ("total", total)):
        checks.check_size(op, name, size)
    if (offsets is None) != (reordered is None):
        raise ValueError(f"{op}: offsets and reordered must be given together")
    if offsets is not None and reordered is not None:
        check_integers(op, "offsets", offsets)
        check_integers(op, "reordered", reordered)
        owners = batch_offsets.shape[0] - 1 if broadcast else ads
        checks.check_equal(op, "offsets", offsets.shape[0], features * owners + 1)
        checks.check_equal(op, "reordered offsets", reordered.shape[0], features * ads + 1)


@primitive(
    "(Tensor batch_offsets, Tensor? offsets, Tensor? reordered, Device device, SymInt ads, SymInt features,"
    " bool broadcast, SymInt rows, SymInt? total) -> (Tensor, Tensor)",
    check=_check,
)
def ad_ranges(
    batch_offsets: Tensor,
    offsets: Tensor | None,
    reordered: Tensor | None,
    device: torch.device,
    ads: int,
    features: int,
    broadcast: bool,
    rows: int,
    total: int | None,
) -> tuple[Tensor, Tensor]:
    """The starts and owned offsets, on `device`, with which `segment_copy` reorders the ads' sequences.

    `batch_offsets` cut `ads` ads into requests. A range is one feature of one request or, with `broadcast`,
    of one ad. `offsets` cut the source's `rows` rows, and `reordered` must be those of the result's `total`.
    Without the two, each sequence is one row.
    """
    count = features * (ads if broadcast else batch_offsets.shape[0] - 1)
    starts = batch_offsets.new_empty(count, dtype=torch.int64, device=device)
    return starts, starts.new_empty(count + 1)
