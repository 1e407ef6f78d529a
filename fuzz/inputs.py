"""Fuzz the input readers: only `ConfigError` may come out, and what passes the check must be usable.

pip install atheris
python fuzz/inputs.py -max_total_time=60
"""

import gzip
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["streamkit_engine.batch.inputs"]):
    from streamkit_engine.batch.inputs import Rows, parse_params
    from streamkit_engine.errors import ConfigError

NAMES = ["in.jsonl", "in.json", "in.csv", "in.txt"]
TEMPLATES = [None, "{c.d[0]}", "{prompt}!", "{a b} {{{c}}}"]
SEEDS = [
    b'\0{"id": 2, "prompt": "a", "seed": 1, "text": {"format": 1}}\n{"messages": [{"role": "user", "c": 1}]}',
    b'\0{"custom_id": "a", "url": "/v1/responses", "body": {"model": "m", "input": "\\ud83d\\ude00"}}',
    b'\1{"requests": [{"custom_id": "a", "params": {"messages": [{"role": "user", "content": NaN}]}}]}',
    b'\1["a", {"prompt": "b", "system": "c", "top_p": 1e9, "params": {"stream": true}}]',
    b'\2title\nID;Prompt;max_tokens;top_p;stop;tools;logprobs;tool_choice\n1;"a\n""b";5;0,5;x;[];no;{}',
    b"\16a b,c,params\n1,2,{}",
    b'\0{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}',
    b'\4{"c": {"d": ["e"]}}',
    b'\100{"prompt": "a", "file": ["https://a/b.pdf", {"bytes": null, "path": "in.jsonl"}]}',
    b"\2" + gzip.compress(b"prompt\na"),
    b"\3one\n\ntwo",
]


def read(data: bytes, folder: Path) -> None:
    choice = data[0] if data else 0
    path = folder / NAMES[choice % 4]
    path.write_bytes(data[1:])
    text = data[1:].decode(errors="replace")
    try:
        if choice == 255:
            parse_params([text])
        template = text if choice == 254 else TEMPLATES[choice // 4 % 4]
        options = {"system": "s" if choice & 16 else None, "keep_going": bool(choice & 32)}
        options["attach"] = ["file"] if choice & 64 else []
        rows = Rows(path, template=template, **options)
        summary = rows.check()
    except ConfigError:
        return
    found = list(rows)
    usable = [row for row in found if not row.problem]
    assert len(found) == summary.count and len({str(row.id) for row in usable}) == len(usable) > 0
    assert all(row.prompt or row.files for row in usable)
    assert all(row.extra.keys() <= set(summary.columns) for row in found)
    msgspec.json.encode(found)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(SEEDS):
            (corpus / str(number)).write_bytes(seed)
        options = ["-timeout=5", "-rss_limit_mb=512", *sys.argv[1:]]
        atheris.Setup([sys.argv[0], str(corpus), *options], lambda data: read(data, Path(scratch)))
        atheris.Fuzz()
