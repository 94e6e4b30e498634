"""The Flower ``ClientApp``. A reply is one vector from the release gate, or a code."""

import contextlib
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.requests import RECORD

Responder = Callable[[Mapping[str, object]], Mapping[str, bytes]]


def create_client_app(respond: Responder, error_log: Path) -> ClientApp:
    """Return the app that turns a request's fields into a reply's by ``respond``."""
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        try:
            record = message.content.get(RECORD, ConfigRecord())  # config_records would hold it in a reference cycle.
            return Message(RecordDict({RECORD: ConfigRecord(dict(respond(record)))}), reply_to=message)
        except Refusal as refusal:
            code = refusal.code
        except Exception:  # Flower would send the exception's text, and with it paths and subject IDs.
            code = Code.SITE_FAILURE
            with contextlib.suppress(OSError), error_log.open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
        return Message(Error(int(code), code.name), reply_to=message)

    return app
