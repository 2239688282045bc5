import os

if os.environ.get('SIMULATED_GPUS'):  # here, as it must come before any import of torch
    from tests import simulated_gpu

    simulated_gpu.install(int(os.environ['SIMULATED_GPUS']))
