"""A base for other programs' JSON, in which an odd optional field must not cost the whole file."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, field_validator
from pydantic_core import PydanticUseDefault

from tapster.presets.settings.forms import Json

Prose = Annotated[str, AfterValidator(lambda text: text.replace("\r\n", "\n").strip())]


class Lenient(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _default_if_odd(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            raise PydanticUseDefault from error


def folded(table: Any) -> Json:
    """Keys without case or underscores, as the formats disagree on both. Nulls are left out."""
    items = table.items() if isinstance(table, dict) else ()
    return {
        key.strip().lower().replace("_", ""): value for key, value in items if value is not None
    }


def picked(table: Json, fields: dict[str, tuple[str, ...]]) -> Json:
    """Each field's value, from the first of its folded names that has one."""
    found = {
        field: [
            table[name] for name in (field.replace("_", ""), *others) if table.get(name, "") != ""
        ]
        for field, others in fields.items()
    }
    return {field: values[0] for field, values in found.items() if values}
