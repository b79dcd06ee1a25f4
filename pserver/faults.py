"""The ways in which a store refuses a call. Each travels as the gRPC status that it names."""

from slotrain.errors import SlotrainError


class StoreError(SlotrainError):
    status = "INTERNAL"


class BadRequestError(StoreError):
    status = "INVALID_ARGUMENT"


class UnknownTableError(StoreError):
    status = "NOT_FOUND"


class OutOfTurnError(StoreError):
    """A push of another generation or a later step, or a server that is not set up for the job."""

    status = "FAILED_PRECONDITION"


class AbortedError(StoreError):
    status = "ABORTED"


class DeadlineError(StoreError):
    status = "DEADLINE_EXCEEDED"


class OverBudgetError(StoreError):
    status = "RESOURCE_EXHAUSTED"


class DiskError(StoreError):
    """The disk that holds rows is full, failing or unfit."""

    status = "DATA_LOSS"


class WrongTokenError(StoreError):
    status = "UNAUTHENTICATED"


class UnreachableError(StoreError):
    status = "UNAVAILABLE"
