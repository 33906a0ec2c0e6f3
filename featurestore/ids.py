"""Account and device ids, read as `ingest` reads them, so that the ranker and the logs mean the same user."""

import re
import uuid
from decimal import Decimal

import numpy as np

NO_ID = frozenset(
    [
        *("", "null", "NULL", "Null", "nan", "NaN", "NAN", "\\N", "NA", "N/A", "n/a", "#N/A", "<NA>"),
        *("None", "none", "NONE", "undefined", "nil", "<nil>", "(null)", "(not set)", "[object Object]"),
        *("#DIV/0!", "#NAME?", "#NUM!", "#REF!", "#VALUE!"),
        *(str(uuid.UUID(int=0)), uuid.UUID(int=0).hex),  # the advertising id of everyone who has opted out
    ]
)
"""What exporters write for a missing value."""

# Whole numbers that have been through a float: 42.0 from pandas, 4.2E7 from Java, 1e+05 from R.
WHOLE_WITH_POINT = r"^(-?(?:0|[1-9][0-9]*))\.0+$"
SCIENTIFIC = r"^[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,3}$"


def read_id(value: object) -> str | None:
    """The id that `value` stands for, or None if it stands for none. Raises ValueError if it has lost digits."""
    if isinstance(value, float | np.floating):
        if abs(float(value)) >= 2 ** (24 if isinstance(value, np.float32) else 53):
            raise ValueError("it is a floating-point number that has lost digits")
        value = int(value) if value.is_integer() else value
    elif isinstance(value, Decimal):
        value = f"{value:f}"
    elif isinstance(value, bool | np.bool_):
        value = str(value).lower()
    text = (text_of_bytes(value) if isinstance(value, bytes) else str(value)).strip(" ")
    if re.match(SCIENTIFIC, text):
        if "E+" in text or float(text) >= 2**53:  # a spreadsheet keeps six digits
            raise ValueError("it is a floating-point number that has lost digits")
        return str(int(float(text))) if float(text).is_integer() else text
    return None if text in NO_ID else re.sub(WHOLE_WITH_POINT, r"\1", text)


def text_of_bytes(value: bytes) -> str:
    """Sixteen bytes are a UUID, unless they are printable ASCII. Others are UTF-8, or else shown in hex."""
    if len(value) == 16 and not re.fullmatch(rb"[ -~]*", value):
        return str(uuid.UUID(bytes=value))
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def user_of(puid: object = None, uniq_id: object = None) -> str | None:
    """The user that a row with these ids belongs to: the account if there is one, else the device, else None."""
    if account := read_id(puid):
        return f"puid:{account}"
    return (device := read_id(uniq_id)) and f"uniq:{device}"
