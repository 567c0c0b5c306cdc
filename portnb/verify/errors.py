"""Why a comparison cannot be made."""

from portnb.facts.evidence import message_of


class Unverifiable(Exception):
    """Its message is the reason, as part of a sentence."""


def reason_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unverifiable) else message_of(error)
    return text.partition("\n")[0][:200]
