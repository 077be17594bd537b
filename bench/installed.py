"""The `burnish` command that is installed beside the package."""

from pathlib import Path

import burnish

COMMAND = Path(burnish.__file__).parents[4] / "bin" / "burnish"
