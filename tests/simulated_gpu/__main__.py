"""`SIMULATED_GPUS=1 python -m tests.simulated_gpu script.py ...` runs a script on the simulator."""

import runpy
import sys
from pathlib import Path

from tests import simulated_gpu

if simulated_gpu.library is None:
    sys.exit(f'There is no simulated GPU: {simulated_gpu.obstacle() or "set SIMULATED_GPUS"}.')
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name='__main__')
