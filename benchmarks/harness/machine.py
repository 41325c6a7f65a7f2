"""This processor, and the threads that attnc and torch take on it."""

import torch

import attnc
from attnc.backends.targets.cpu import host
from attnc.runtime.cores import usable_cores
from benchmarks.harness.flags import add_count


def add_threads(parser):
    add_count(parser, "--threads", usable_cores())


def use_threads(threads):
    """Gives a line that names the machine."""
    torch.set_num_threads(threads)
    attnc.set_num_threads(threads)
    return f"{host().model}, {threads} threads, torch {torch.__version__}"
