"""Where the files beside the package are: in the checkout, or inside an installed package."""

from __future__ import annotations

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
_BUNDLED = PACKAGE / "assets"  # The wheel puts them here.
IS_CHECKOUT = not _BUNDLED.is_dir()
ASSETS = PACKAGE.parent if IS_CHECKOUT else _BUNDLED
RECIPES = ASSETS / "recipes"
