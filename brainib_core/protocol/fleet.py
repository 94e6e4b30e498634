"""The part of Flower 1.42's Fleet API that sites use, and the gateway's reasons for turning a caller away."""

from enum import StrEnum

PREFIX = "/v1/fleet/"
KEY_HEADER, TIME_HEADER, SIGNATURE_HEADER = "flwr-public-key", "flwr-timestamp", "flwr-signature"
REASON_HEADER = "brainib-refusal"

HEARTBEAT_SECONDS = 5
LONG_POLL_SECONDS = 15

# Flower takes a signed time from 305 s ago to 5 s ahead. Sites sign the middle of that, so either error is borne.
CLOCK_TOLERANCE_SECONDS = 150


class Route(StrEnum):
    """The only routes that the gateway answers."""

    ACTIVATE = "activate-node"
    DEACTIVATE = "deactivate-node"
    HEARTBEAT = "send-node-heartbeat"
    PULL = "pull-messages"
    PUSH = "push-messages"


class ObjectRoute(StrEnum):
    """The further routes by which a stock SuperLink moves a message's content."""

    PULL = "pull-object"
    PUSH = "push-object"
    CONFIRM = "confirm-message-received"


class Reason(StrEnum):
    """Why the gateway refused a request."""

    ROUTE = "route"
    NOT_ENROLLED = "not_enrolled"
    CLOCK = "clock"
    TOO_LARGE = "too_large"
    MALFORMED = "malformed"
