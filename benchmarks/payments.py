"""For `chaos`: a slow tool that must never run twice, a model that calls it, and the audit of its ledger."""

import os
from collections import Counter
from pathlib import Path

import anyio

from streamkit_engine import StreamState, ToolContext
from streamkit_engine.testing import Reply, Request, ToolCall

PAYER = "payer"
SECONDS = 2.0
_INSTALMENTS = 14  # enough to last through every blow


async def pay(instalment: int, context: ToolContext) -> str:
    """Pay one instalment."""
    with open(context.data["ledger"], "a") as ledger:
        print(context.stream_id, instalment, os.getpid(), file=ledger)
    await anyio.sleep(SECONDS)
    return "paid"


def reply(request: Request) -> Reply | None:
    if request.prompt.startswith(PAYER) and request.step < _INSTALMENTS:
        return Reply(tool_calls=[ToolCall("pay", {"instalment": request.step})])
    return None


def audit(ledger: Path, states: dict[str, StreamState], struck: set[int]) -> tuple[list[str], str]:
    """The faults, and a summary. Only a process that was `struck` dead or frozen may lose a result."""
    lines = [line.split() for line in ledger.read_text().splitlines()]
    payer = {(id, int(instalment)): int(pid) for id, instalment, pid in lines}
    counts = Counter((id, instalment) for id, instalment, _ in lines)
    faults = [
        f"{id} paid instalment {instalment} {n} times" for (id, instalment), n in counts.items() if n > 1
    ]
    unknown = 0
    for id, state in states.items():
        for call in state.tool_calls:
            pid = payer.get((id, call.args["instalment"]))
            unknown += call.outcome_unknown
            if call.outcome_unknown and pid and pid not in struck:
                faults.append(f"{id} lost the result of a payment, though its worker was not killed")
            elif not (call.outcome_unknown or (pid and call.result == "paid")):
                faults.append(f"{id} has a call that was never paid: {call}")
    twice = len(lines) - len(counts)
    return (
        faults,
        f"{len(lines)} payments, {twice} made twice; {unknown} cut short by a kill or a freeze.",
    )
