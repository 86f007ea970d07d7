"""A hash of source code. torch.compile's caches on disk must not outlive a change to it."""

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parent


@functools.cache
def source_hash(*packages: Path) -> str:
    sources = (path.read_bytes() for package in packages for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
