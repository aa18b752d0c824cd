"""Write files so that a crash or a full disk leaves the old ones in place."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fusions.errors import WriteError


def scratch_name(path: Path) -> Path:
    return path.with_name(f".fusions-{uuid.uuid4().hex[:12]}.tmp")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block completes.

    With `durable`, its content reaches the disk first, so that a power cut loses nothing either.
    """
    if path.exists() and not path.is_file():
        raise WriteError(f"cannot write {path}: it is not a regular file")
    scratch = scratch_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def append(source: Path, file: BinaryIO) -> None:
    with source.open("rb") as original:
        shutil.copyfileobj(original, file, 8 << 20)
    file.flush()
