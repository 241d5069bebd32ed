"""Commands that build and check the project. Run them from its root: `python -m tools.NAME`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "book"))  # for its `examples`, as in a chapter
