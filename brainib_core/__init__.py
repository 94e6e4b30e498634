"""The science and the vocabulary that sites and the coordinator share."""

import os

FLOWER_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}

# Every package imports this one first, so Flower's and Ray's calls home are off before they load.
os.environ.update(
    FLOWER_SWITCHES,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",  # `ray start` would still report that its statistics are off.
)
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # On CUDA, PyTorch would need a C compiler at run time.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would print the errors that are handled here.
