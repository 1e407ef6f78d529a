import pytest
from tenacity import stop_after_attempt

from streamkit_engine import ConfigError, Retry


@pytest.mark.parametrize(
    "options",
    [
        {"retry": False},
        {"retry": ConnectionError},  # callable, and what it returns is always true
        {"stop": stop_after_attempt},
        {"wait": None},
        {"max_retry_after": -1},
        {"max_retry_after": None},
    ],
)
def test_a_bad_policy_is_refused_before_the_first_failure(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Retry(**options)
