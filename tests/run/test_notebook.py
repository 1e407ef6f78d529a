"""The tutorial's first example, in a real Jupyter kernel."""

import re
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
INTERRUPTED = """
import os, signal, threading
def interrupt(progress):
    if progress.counts["done"] == 2 and not sent:
        sent.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
sent, llm = [], SyncClient("openai:any", base_url="URL")
llm.map(["one", "slow", "three"], on_progress=interrupt)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_a_frame_is_labelled_in_six_lines_and_an_interrupt_loses_nothing(here, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("pandas")
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    sim = here.serve(faults=lambda r: "stall" if (r.prompt, r.attempt) == ("slow", 1) else None)
    example = re.search(r"```python\n(.*?)```", TUTORIAL.read_text("utf-8"), re.S)[1]
    assert len([line for line in example.splitlines() if line]) <= 6
    cells = [
        example,
        "print(list(batch.to_frame()['output'].isin(['good', 'bad'])))",
        INTERRUPTED.replace("URL", sim.url),
        'print(llm.ask("Hi").text, llm.map(["one", "slow", "three"], progress=False).totals.done)',
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=60, allow_errors=True).execute()
    labelled, checked, interrupted, carried_on = (cell.outputs for cell in notebook.cells)
    assert "2 done, 0 failed" in labelled[0].data["text/html"]
    assert checked[0].text == "[True, True]\n"
    assert '<progress value="' in interrupted[0].data["text/html"]
    assert interrupted[-1].ename == "KeyboardInterrupt"
    assert "".join(each.text for each in carried_on) == f"{sim.answer('Hi')} 3\n"
    assert here.asked() == ["Hi", "one", "slow", "slow", "three"]
