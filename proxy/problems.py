"""Gives each error its HTTP status. A dialect gives it a shape."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException

from tapster.native.errors import PromptTooLong, RequestError, TapsterError, Unavailable


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    overflow: PromptTooLong | None = None

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        match error:
            case PromptTooLong():
                return cls(400, str(error), overflow=error)
            case RequestError():
                return cls(400, str(error), error.field)
            case Unavailable():
                return cls(503, str(error))
            case TapsterError():
                return cls(500, str(error))
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, "Tapster failed on this request. Its log has the details.")
