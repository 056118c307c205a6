import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[2] / folder) for folder in ("tests/python", "src/python")]

from gpu_host import driver, host

__all__ = ["driver", "host"]
