import uuid
from decimal import Decimal

import numpy as np
import pytest

from longhist.featurestore.ids import user_of

ID = uuid.UUID("5e0f7c1a-93b2-4d68-a1c4-7f20e6b95d33")


@pytest.mark.parametrize("written", [42, 42.0, np.float32(42), Decimal("42.00"), b"42", " 42 ", "42.0", "4.2E1"])
def test_number_is_the_same_user_however_it_is_written(written):
    assert user_of(written, "device") == "puid:42"


@pytest.mark.parametrize("written", [ID, ID.bytes, str(ID), str(ID).encode()])
def test_uuid_is_the_same_user_however_it_is_written(written):
    assert user_of(uniq_id=written) == f"uniq:{ID}"


@pytest.mark.parametrize("nothing", [None, float("nan"), "", "NA", "None", "undefined", bytes(16), uuid.UUID(int=0)])
def test_placeholder_is_no_account_and_no_device(nothing):
    assert (user_of(nothing, "d"), user_of(nothing, nothing)) == ("uniq:d", None)


@pytest.mark.parametrize("typed", ["0", "0042", "77.10", "1e3", "Nan", "Na", "a:b"])
def test_other_text_stays_as_typed(typed):
    assert user_of(typed) == f"puid:{typed}"


@pytest.mark.parametrize("rounded", ["1.23457E+11", "1.2345678901234568e+16", 2.0**53, np.float32(2**24)])
def test_number_that_has_lost_digits_is_refused(rounded):
    with pytest.raises(ValueError, match="lost digits"):
        user_of(rounded)
