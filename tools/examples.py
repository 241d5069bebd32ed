"""The Python examples of a Markdown page."""

import re
from pathlib import Path


def script(page: Path, folder: Path) -> Path:
    """Write a page's examples as one file, from which Triton can read a kernel's source."""
    if not (examples := re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
        raise ValueError(f"{page} has no Python example")
    (path := folder / f"{page.stem}_examples.py").write_text("\n".join(examples))
    return path
