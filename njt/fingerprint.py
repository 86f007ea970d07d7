"""A hash of the library's source. torch.compile's caches on disk must not outlive a change to it."""

from pathlib import Path

from njt_kernels import fingerprint

SOURCE_HASH = fingerprint.source_hash(Path(__file__).parent, fingerprint.PACKAGE)
