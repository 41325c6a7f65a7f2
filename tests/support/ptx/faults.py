"""How a kernel fails."""


class Fault(Exception):
    """The kernel did what the ISA leaves undefined, or what the interpreter cannot judge."""


def unknown(what="this instruction"):
    return Fault(f"the interpreter does not know {what}")
