"""An exception travels from a worker to the caller with its type and traceback."""

import pickle
import traceback
from contextlib import suppress

from tblib import Traceback

from .._errors import TransferError
from .._model.pickling import ReturnPickler, load_returned
from .protocol import Failed


def dump(obj: object) -> bytes | None:
    """Return a pickle for the caller, or `None` if there can be none."""
    with suppress(Exception):
        return ReturnPickler().dumps(obj)
    return None


def pack(error: BaseException, serial: int) -> bytes:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None:  # Pickling drops the chain.
        error.add_note("It followed:\n" + "".join(traceback.format_exception(cause)).rstrip())
    frames = Traceback(error.__traceback__).to_dict() if error.__traceback__ else None
    text = "(an exception that cannot be printed)"
    with suppress(Exception):
        text = str(error)
    failed = Failed(serial, dump(error), dump(type(error)), type(error).__qualname__, text, frames)
    return pickle.dumps(failed)


def unpack(frame: bytes) -> tuple[int, BaseException]:
    """Return the serial number of the instruction that has failed, and its error."""
    failed: Failed = pickle.loads(frame[1:])
    # tblib leaves its own frame in a cycle, which would keep all frames above it alive. A generator's links to none.
    frames = next((Traceback.from_dict(it).as_traceback() for it in [failed.traceback] if it), None)
    return failed.serial, _rebuild(failed).with_traceback(frames)


def _rebuild(failed: Failed) -> BaseException:
    with suppress(Exception):
        error: BaseException = load_returned(failed.pickled or b"")
        # A constructor that takes something other than the message has just garbled it.
        if str(error) != failed.text and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (failed.text,)
        return error
    with suppress(Exception):
        cls: type[BaseException] = load_returned(failed.pickled_type or b"")
        error = cls.__new__(cls)
        error.args = (failed.text,)
        str(error)  # Its `__str__` may need what its constructor would have set.
        return error
    return RuntimeError(f"{failed.type_name}: {failed.text}")


def attribute(error: BaseException, replica: str) -> None:
    """Say which replica raised `error`: in its message if that is a plain string, or else in a note."""
    if isinstance(error, TransferError) and error.out_of_memory is not None:
        attribute(error.out_of_memory, replica)
    if isinstance(error, TransferError):
        return
    if len(error.args) <= 1 and type(error).__str__ is BaseException.__str__ and isinstance(error, Exception):
        message = error.args[0] if error.args else ""
        if isinstance(message, str):
            error.args = (f"{message} (raised in {replica})".lstrip(),)
            return
    error.add_note(f"Raised in {replica}.")
