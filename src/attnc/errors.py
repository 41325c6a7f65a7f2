"""The errors that a caller can cause. Each message gives the thing, the numbers and the remedy."""


class Error(Exception):
    """The base of every error that attnc raises on purpose."""


class InputError(Error, ValueError):
    """An array or an option is malformed, or disagrees with another."""


class ScheduleError(Error):
    """A schedule is illegal, or cannot fit the memory limit."""


class UnsupportedError(Error, NotImplementedError):
    """The request makes sense, but attnc cannot do it."""


class DeviceError(Error):
    """The device, driver or processor that a kernel needs is not there."""
