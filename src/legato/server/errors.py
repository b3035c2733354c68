"""Refusals that name a field of the request, in no API's terms."""

from legato.errors import InputError


class FieldError(InputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class UnsupportedError(FieldError):
    """The field is well formed, but Legato or this model cannot do what it asks."""


class UnknownModelError(FieldError):
    """The server has no model of that name."""
