"""The base of every settings class: frozen, and strict about unknown keys."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from chirpsift.errors import InputError


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def get_default(cls, field_name: str) -> Any:
        return cls.model_fields[field_name].get_default(call_default_factory=True, validated_data={})

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`, or raise one InputError that names `source` and every invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = []
            for detail in error.errors():
                key = ".".join(map(str, detail["loc"]))
                message = "unknown key" if detail["type"] == "extra_forbidden" else detail["msg"]
                messages.append(f"{key}: {message}" if key else message)
            raise InputError(f"{source}: {'; '.join(messages)}") from None
