"""`gpud` over the simulated link, with whole layers in turn: it spreads nothing, and no worker relieves another."""

import runpy
from pathlib import Path

from gpud.control.fleet.paces import Paces
from gpud.control.placement import spreading

if __name__ == "__main__":
    spreading.plan = lambda *_: None
    Paces.update = lambda *_: {}
    runpy.run_path(str(Path(__file__).with_name("slow_link.py")), run_name="__main__")
