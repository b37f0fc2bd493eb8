import numpy as np
import pytest

from skymend_client.imaging.grades import RatioRule, compute_grade, compute_greening_rate
from tests.support.errors import raises_error


def test_compute_grade_uses_quarters():
    assert [compute_grade(ratio) for ratio in (0, 0.249, 0.25, 0.5, 0.749, 0.75, 1)] == [1, 1, 2, 3, 3, 4, 4]


def test_ratio_rule_defaults_to_paper_thresholds():
    assert [RatioRule().threshold(name) for name in ("roof", "tin roof", "road", "lawn")] == [0.1, 0.1, 0.25, 0.25]
    assert RatioRule().damaged("roof", 0.1)
    assert not RatioRule().damaged("road", 0.24)


def test_ratio_rule_parses_settings():
    rule = RatioRule.parse(["Road = 5%", "solar=0.02"])
    assert [rule.threshold(name) for name in ("road", "street", "solar", "roof")] == [0.05, 0.05, 0.02, 0.1]


@pytest.mark.parametrize("setting", ["roof", "=0.1", "roof=10", "roof=nan", "roof=-1", "roof=much"])
def test_ratio_rule_rejects_invalid_setting(setting):
    with raises_error("threshold_invalid", setting, "as in roof="):
        RatioRule.parse([setting])


def test_greening_rate_includes_shaded_grass():
    image = np.full((100, 100, 3), (128, 126, 124), np.uint8)
    image[:20] = 70, 130, 50
    image[20:40] = 18, 33, 13
    assert compute_greening_rate(image) == pytest.approx(0.4, abs=0.02)
