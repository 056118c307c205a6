import sys

from gpu_host import ROOT, driver, host

__all__ = ["driver", "host"]

sys.path.insert(0, str(ROOT / "src/python"))
