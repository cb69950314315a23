"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from pathlib import Path

from triptych.errors import ModelError, StorageError


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"`path` must be the name of a file, not a {type(path).__name__}.")
    return Path(path)


def write_atomically(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    target = as_path(path).resolve()
    draft = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        with draft.open("xb") as file:
            try:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                file.close()
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"{os.fspath(path)!r} could not be written: {error.strerror or error}."
        ) from error
