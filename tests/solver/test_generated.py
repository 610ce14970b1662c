"""Default fits of generated models, against their closed forms."""

import pytest

from benchmarks.closed_forms import family
from benchmarks.honesty import judge, verdict


@pytest.mark.parametrize(
    "seed", [*range(30), 680, 692], ids=lambda seed: f"{family(seed).__name__}-{seed}"
)
def test_a_generated_model_is_fitted_within_the_aim_and_its_stated_error(seed):
    result = judge(seed)
    assert result["verdict"] == "right", result


@pytest.mark.parametrize(
    ("error", "claimed", "expected"),
    [
        (9e-7, 4e-7, "right"),
        (9e-10, 1e-15, "right"),
        (9e-7, 1e-12, "overconfident"),
        (2e-4, 1e-4, "coarse"),
        (4e-4, 1e-4, "overconfident"),
        (2e-2, 1e-2, "wrong"),
        (float("inf"), 1e-9, "wrong"),
    ],
)
def test_the_judge_tells_the_verdicts_apart(error, claimed, expected):
    assert verdict(error, claimed) == expected
