"""Other CPUs' kernels, in a form that runs here."""

from dataclasses import replace

from attnc.backends.targets import find_target


def on_this_processor(name):
    """The target's tiles, buffers and vectors, which LLVM splits or joins to suit this machine."""
    here = find_target("host")
    machine = {"triple": here.triple, "model": here.model, "features": here.features}
    target = find_target(name)
    machine["matrices"] = tuple(x for x in target.matrices if x in here.matrices)
    return replace(target, name=f"{name} on this processor", **machine)
