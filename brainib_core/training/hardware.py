"""Choosing the device and the precision."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from brainib_core.cores import core_count
from brainib_core.errors import BrainibError

DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["auto", "float32", "bf16"]


@dataclass(frozen=True)
class Hardware:
    """Where and how a site computes. Results depend on ``device`` and ``bf16``, never on ``workers``."""

    device: torch.device
    bf16: bool
    workers: int

    def __str__(self) -> str:
        return f"{self.device.type}, {'bf16' if self.bf16 else 'float32'}"


def choose_hardware(
    device: DeviceChoice = "auto", precision: PrecisionChoice = "auto", workers: int | None = None
) -> Hardware:
    """Take CUDA when it is present, bf16 where the hardware has it, and every core."""
    if device not in get_args(DeviceChoice) or precision not in get_args(PrecisionChoice):
        raise BrainibError("The device is auto, cpu or cuda, and the precision auto, float32 or bf16.")
    if workers is not None and workers < 1:
        raise BrainibError(f"--workers is {workers}. Give 1 or more.")
    cuda = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not cuda:
        raise BrainibError("PyTorch finds no CUDA device. Install its CUDA build, or use --device cpu.")
    if cuda:
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # oneDNN also emulates bf16, more slowly than float32, so ask for the instructions themselves.
        native_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return Hardware(
        device=torch.device("cuda" if cuda else "cpu"),
        bf16=native_bf16 if precision == "auto" else precision == "bf16",
        workers=workers or core_count(),
    )
