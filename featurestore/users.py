"""How a user is written: `puid:<id>` for an account, `uniq:<id>` for a device."""

import re

from longhist.featurestore.ids import read_id

KINDS = ("puid", "uniq")
MAX_USER_LENGTH = 4096
# Ids that `read_id` leaves as they are. Nearly all are such, and this is on the path of every read.
ALREADY_CANONICAL = re.compile(r"(?:puid|uniq):[0-9A-Za-z_-]{1,1024}")


def split_user(text: str) -> tuple[str, str]:
    """The kind and the id, without spaces around them. No error quotes the text."""
    if isinstance(text, str) and len(text) <= MAX_USER_LENGTH:
        kind, _, padded = text.lstrip(" ").partition(":")
        if kind in KINDS and (identifier := padded.strip(" ")):
            return kind, identifier
    raise ValueError(f"A user is text such as 'puid:42' or 'uniq:a1b2', of at most {MAX_USER_LENGTH:,} characters.")


def canonical_user(text: str) -> str:
    """The user as `ingest` stores them. Text with no kind raises, since it would otherwise read as a new user."""
    if isinstance(text, str) and ALREADY_CANONICAL.fullmatch(text):
        return text
    kind, identifier = split_user(text)
    try:
        return f"{kind}:{read_id(identifier) or identifier}"
    except ValueError as error:
        raise ValueError(f"The user's id cannot be read: {error}.") from None
