"""The Flower ``ClientApp``. A reply is one vector from the release gate, or a code."""

import contextlib
import traceback

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from brainib_client.site import Site
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.requests import RECORD


def create_client_app(site: Site) -> ClientApp:
    """Return the app that answers for ``site``."""
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        try:
            record = message.content.config_records.get(RECORD, ConfigRecord())
            vector = site.answer(record.get("request"), record.get("weights"))
            return Message(RecordDict({RECORD: ConfigRecord({"vector": vector})}), reply_to=message)
        except Refusal as refusal:
            code = refusal.code
        except Exception:  # Flower would send the exception's text, and with it paths and subject IDs.
            code = Code.SITE_FAILURE
            with contextlib.suppress(OSError), site.error_log.open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
        return Message(Error(int(code), code.name), reply_to=message)

    return app
