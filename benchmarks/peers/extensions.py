"""Load the operators of a package without importing it, so its dependencies may be absent."""

import importlib.metadata

import torch


def load_operators(package, library, built_for):
    """`built_for` is the version of torch that the library needs. Any failure is an ImportError."""
    if built_for.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(f"{package} is built for torch {built_for}, not {torch.__version__}")
    try:
        torch.ops.load_library(importlib.metadata.distribution(package).locate_file(library))
    except OSError as error:
        raise ImportError(str(error.__cause__ or error)) from error
