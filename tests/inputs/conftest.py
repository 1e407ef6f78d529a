import json

import pytest

from streamkit_engine.batch.inputs import Rows
from streamkit_engine.errors import ConfigError


@pytest.fixture
def rows_of(tmp_path):
    """`Rows` over a file of these bytes, this text, or these records as JSON lines."""

    def rows_of(content, name="in.jsonl", **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Rows(tmp_path / name, **options)

    return rows_of


@pytest.fixture
def refusal(rows_of):
    def refusal(*args, **options):
        with pytest.raises(ConfigError) as caught:
            rows_of(*args, **options).check()
        return str(caught.value)

    return refusal
