"""How a user is written: `puid:<id>` for an account, `uniq:<id>` for a device."""

KINDS = ("puid", "uniq")
MAX_USER_LENGTH = 4096


def canonical_user(text: str) -> str:
    """The user as `ingest` stores them, which is with no spaces around the id.

    Text that names no user raises, since it would otherwise read as a new one. The error does not quote it.
    """
    if isinstance(text, str) and len(text) <= MAX_USER_LENGTH:
        kind, _, padded = text.lstrip(" ").partition(":")
        if kind in KINDS and (identifier := padded.strip(" ")):
            return f"{kind}:{identifier}"
    raise ValueError(f"A user is text such as 'puid:42' or 'uniq:a1b2', of at most {MAX_USER_LENGTH:,} characters.")
