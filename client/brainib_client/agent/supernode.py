"""Answering inside a stock SuperNode, which starts a new process for each message.

Whoever controls the SuperLink chooses the code that such a node runs. So this refusal keeps a hospital from setting one
up by mistake, but it protects nothing that the node's user can read.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from flwr.app import Context, Message

from brainib_client.agent.custodian import Custodian
from brainib_client.agent.metrics import SiteMetrics
from brainib_client.app import create_client_app
from brainib_client.folder import SiteFolder
from brainib_core.errors import BrainibError
from brainib_core.files import exclusive
from brainib_core.logs import log, log_to_terminal
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.threads import steady_pool
from brainib_core.training.hardware import choose_hardware

FOLDER_KEY = "brainib-site"


def answer_for_public_data(message: Message, context: Context) -> Message:
    """Answer as the site's agent would, if the node's own configuration names a site whose data are public."""
    path = Path(str(context.node_config.get(FOLDER_KEY, "")))
    named = FOLDER_KEY in context.node_config and SiteFolder(path).keys_file.exists()

    def respond(record: Mapping[str, object]) -> dict[str, bytes]:
        if not named:
            log.warning("Refused with NOT_PUBLIC: --node-config must give a site's folder as %s.", FOLDER_KEY)
            raise Refusal(Code.NOT_PUBLIC)
        return _answer(SiteFolder(path), record)

    with log_to_terminal():
        return create_client_app(respond, SiteFolder(path).error_log if named else Path(os.devnull))(message, context)


def _answer(folder: SiteFolder, record: Mapping[str, object]) -> dict[str, bytes]:
    with ExitStack() as stack:
        stack.enter_context(steady_pool())
        custodian = stack.enter_context(closing(Custodian(folder, choose_hardware(), SiteMetrics(folder))))
        if not folder.settings().policy.public_data:
            why = f"A stock SuperNode runs any code that it is sent, and {folder.settings_file} does not set "
            custodian.turn_away(refusal := Refusal(Code.NOT_PUBLIC, f"{why}policy.public_data. Stop this node."))
            raise refusal
        try:
            stack.enter_context(exclusive(folder.agent_lock, "Another process is answering for this site."))
        except BrainibError as busy:
            custodian.turn_away(refusal := Refusal(Code.STOPPED, str(busy)))
            raise refusal from None
        return custodian.answer(record)
