"""Keep the master's render-error text, which may quote pillar, out of the minion's logs."""

from __future__ import annotations

import logging

from ._saltutil_core_report import RENDER_FAILED, short_form


def shorten_render_errors() -> None:
    """From now on, cut that text out of all that this process logs.

    The text is for the caller alone, but Salt logs a function's error and a state's comment.
    """
    for handler in logging.root.handlers:
        handler.addFilter(_shorten)


def _shorten(record: logging.LogRecord) -> bool:
    try:
        message = record.getMessage()
    except (TypeError, ValueError):  # The handler reports a malformed record by itself.
        return True
    if RENDER_FAILED in message:
        record.msg, record.args = short_form(message), ()
    # Salt has a second attribute, for tracebacks that only some log levels show.
    for name in ("exc_info", "exc_info_on_loglevel_instance"):
        exception = getattr(record, name, None)
        if exception and RENDER_FAILED in str(exception[1]):
            setattr(record, name, None)
            record.exc_text = None
    return True
