"""The option that the benchmarks share. It loads no PyTorch, which would slow a baseline's start."""

import argparse


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes CUDA when present"
    )
