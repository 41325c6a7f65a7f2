"""Where the repository and the tests' data files are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MLIR = ROOT / "tests" / "data" / "mlir"
STORED = ROOT / "tests" / "data" / "stored"
