"""Writing a file so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from nbperf.core.errors import NbperfError

PathLike = str | os.PathLike[str]


def destination(path: PathLike) -> Path:
    """Check that a file can go there, before any work is spent on its contents."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise NbperfError(f"Cannot save to {path}: it is a folder.")
    if not target.parent.is_dir():
        raise NbperfError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise NbperfError(f"Cannot save to {path}: the folder {target.parent} is not writable.")
    return target


def write_atomically(path: PathLike, content: bytes) -> Path:
    target = destination(path)
    scratch = target.with_name(f".nbperf-{uuid.uuid4().hex}.tmp")
    try:
        with open(scratch, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError as error:
        raise NbperfError(f"Cannot save to {path}: {error.strerror or error}.") from error
    finally:
        scratch.unlink(missing_ok=True)
    return target
