"""A hash of the library's source. torch.compile's caches on disk must not outlive a change to it."""

import hashlib
from pathlib import Path

import njt_kernels

_PACKAGES = (Path(__file__).parent, Path(njt_kernels.__file__).parent)

SOURCE_HASH = hashlib.sha256(
    b"".join(path.read_bytes() for package in _PACKAGES for path in sorted(package.rglob("*.py")))
).hexdigest()[:16]
