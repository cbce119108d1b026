"""Run every tutorial, and keep one small picture of each for the manual's gallery."""

import contextlib
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
from PIL import Image

DOCS = Path(__file__).resolve().parent
# Of the tutorials that draw several.
CHOSEN = {"laboratory_campaign": "front", "map_from_csv": "zinc", "trust_the_error_bars": "after"}

matplotlib.use("Agg")
for script in sorted((DOCS.parent / "tutorials").glob(f"{''.join(sys.argv[1:2])}*.py")):
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        runpy.run_path(str(script))
        (drawn,) = Path("output").glob(f"{CHOSEN.get(script.stem, '*')}.png")
        picture = Image.open(drawn).convert("RGB")
        picture.thumbnail((720, 360))
        picture.quantize(128).save(
            DOCS / "images" / "gallery" / f"{script.stem}.png", optimize=True
        )
