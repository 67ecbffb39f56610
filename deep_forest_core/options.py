"""The base class of validated options. Importing this module does not load NumPy."""

from typing import Any, Self, override

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from deep_forest_core.errors import OptionError

_LIMIT_OPERATORS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_LIMIT_ERROR_TYPES = {"greater_than_equal", "greater_than", "less_than_equal", "less_than"}


class OptionsModel(BaseModel):
    """Immutable options that raise a one-line `OptionError` if a value is invalid.

    Declare each field with `pydantic.Field(default, ge=..., le=..., description=...)`. Error
    messages include the unit that `json_schema_extra={"unit": "s"}` declares. A validator's
    `ValueError("must be ...")` is reported with the field's name and the value.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise OptionError(_format_error(type(self), error.errors()[0])) from None

    # Without this flag, pydantic would call __init__ for nested models, and their errors would
    # lose the name of the enclosing field.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    @override
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        """Validate a mapping of field names to values, or raise `OptionError`."""
        try:
            return super().model_validate(obj, **options)
        except ValidationError as error:
            raise OptionError(_format_error(cls, error.errors()[0])) from None

    @classmethod
    def get_default(cls, name: str) -> Any:
        """Return the default value of the field `name`."""
        return cls.model_fields[name].get_default(call_default_factory=True)

    @classmethod
    def get_description(cls, name: str) -> str:
        """Return the description of the field `name`, or an empty string if it has none."""
        return cls.model_fields[name].description or ""

    @classmethod
    def check_field(cls, name: str, value: Any) -> None:
        """Raise `OptionError` if `value` is invalid for the field `name` by itself."""
        try:
            cls.__pydantic_validator__.validate_python({name: value})
        except ValidationError as error:
            for details in error.errors():
                if details["loc"][:1] == (name,):
                    raise OptionError(_format_error(cls, details)) from None

    def replace_fields(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied, or raise `OptionError`."""
        values = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(values | changes)


def get_field_limits(field: FieldInfo) -> dict[str, float]:
    """Return a field's numeric limits, keyed by `ge`, `gt`, `le` and `lt`, lower limit first."""
    return {
        keyword: getattr(constraint, keyword)
        for keyword in _LIMIT_OPERATORS
        for constraint in field.metadata
        if getattr(constraint, keyword, None) is not None
    }


def _format_error(model: type[BaseModel], error: ErrorDetails) -> str:
    name, field = _find_field(model, error["loc"])
    context = error.get("ctx", {})
    if error["type"] == "extra_forbidden":
        unknown_name = ".".join(map(str, error["loc"]))
        return f"unknown option {unknown_name!r}; the options are {', '.join(model.model_fields)}"
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"{name} is required"

    if error["type"] in _LIMIT_ERROR_TYPES:
        # The limits of a tuple's elements are not among the field's own.
        limits = (get_field_limits(field) if field else {}) or context
        requirement = f"must be {_format_limits(limits)}{_format_unit(field)}"
    elif error["type"] == "value_error":
        requirement = str(context["error"])
        if not name:
            return requirement
        if not requirement.startswith("must"):
            return f"{name}: {requirement}"
    elif error["msg"].startswith("Input should"):
        requirement = error["msg"].replace("Input should", "must", 1)
    else:
        requirement = f"is invalid ({error['msg']})"
    return f"{name or 'options'} {requirement}, got {error['input']!r}"


def _find_field(
    model: type[BaseModel], location: tuple[int | str, ...]
) -> tuple[str, FieldInfo | None]:
    """Return the dotted name and the definition of the innermost field in `location`."""
    fields: dict[Any, FieldInfo] = model.model_fields
    names: list[str] = []
    field = None
    for key in location:
        if key not in fields:  # a tuple index or the tag of a union member
            break
        field = fields[key]
        names.append(str(key))
        fields = getattr(field.annotation, "model_fields", {})
    return ".".join(names), field


def _format_limits(limits: dict[str, float]) -> str:
    if limits.keys() == {"ge", "le"}:
        return f"between {limits['ge']:.12g} and {limits['le']:.12g}"
    return " and ".join(
        f"{_LIMIT_OPERATORS[keyword]} {limit:.12g}" for keyword, limit in limits.items()
    )


def _format_unit(field: FieldInfo | None) -> str:
    schema = field.json_schema_extra if field else None
    return f" {schema['unit']}" if isinstance(schema, dict) and "unit" in schema else ""
