"""One stream across its attempts. This is the engine.

source.py      what a source is, and the sink that it writes to
resumable.py   `resumable()`, and the sources that have routes
loop.py        the retry loop, which runs them
choice.py      which route gets the next attempt
route.py       one way to an answer, and its plan for an attempt
attempt.py     one attempt: its time limits, and how it ends
driver.py      a user's async iterable as an attempt
joins.py       how an attempt's text is joined to the text that stands
ledger.py      what each attempt cost, and how it ended
memo.py        what a stream remembers across a crash
"""
