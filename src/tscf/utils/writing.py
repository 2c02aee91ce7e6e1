"""Write a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

FilePath = str | os.PathLike[str]


def write_whole(path: FilePath, text: str) -> None:
    """Write beside the file and then rename, so that a failure leaves the old one as it was."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a file; {str(path)!r} is something else.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder for {str(path)!r} does not exist.")
    draft = target.with_name(f".tscf-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
