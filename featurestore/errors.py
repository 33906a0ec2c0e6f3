"""Why the store could not answer. No message holds a password or a user's id."""


class StoreError(Exception):
    """Every failure of the feature store is one of these."""


class RedisUnavailableError(StoreError):
    """Redis is down, slow, read-only or full, or it refuses the credentials."""


class VersionUnavailableError(StoreError):
    """The model version is not served, or Redis does not hold all of its vectors."""


class RecentEventsUnavailableError(StoreError):
    """Recent events are switched off, or Redis has lost them."""


class DamagedRecordError(StoreError):
    """A value in Redis is not as it was written."""


class NewerFormatError(StoreError):
    """A later release of longhist wrote this."""


class ForeignKeysError(StoreError):
    """The keys under this name belong to another warehouse."""


class IncompletePublicationError(StoreError):
    """Redis does not hold everything that a publication gave it."""
