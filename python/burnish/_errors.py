"""The exceptions, which mirror those of burnish/error.h."""


class Error(Exception):
    """The base of every error that Burnish raises."""

    __module__ = "burnish"


class InputError(Error, ValueError):
    """A file, tensor or option that the caller gave cannot be used."""

    __module__ = "burnish"


class UnsupportedError(InputError):
    """The model is valid but uses something that Burnish does not implement."""

    __module__ = "burnish"


class DeviceError(Error, RuntimeError):
    """The device or one of its libraries is missing or has failed."""

    __module__ = "burnish"


class OutOfMemoryError(DeviceError):
    """The device has too little free memory."""

    __module__ = "burnish"
