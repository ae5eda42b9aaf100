"""How calibration text is divided."""

import pytest

from composer_ext.calibration.text import Calibration
from composer_ext.models.labels import IGNORE
from tests.support.models import token_ids


@pytest.mark.parametrize("share", [1 / 24, 1 / 3])
@pytest.mark.parametrize("rows", [1, 5, 64, 65, 500])
def test_no_token_both_fits_and_judges(rows, share):
    calibration = Calibration.of(token_ids(rows)).judged(share)
    assert calibration.tokens > 0 and calibration.labelled_tokens > 0
    assert not any(batch.present[batch.labels != IGNORE].any() for batch in calibration.batches)
