"""Which attempt fails or starts slowly: a function of the seed, the prompt and the attempt's number."""

from dataclasses import replace

from .conversation import Request
from .faults import CUTS, Fault, as_fault
from .options import Options
from .seeding import seeded


def choose_fault(options: Options, request: Request) -> Fault | None:
    if callable(options.faults):
        scripted = options.faults(request)
    elif request.is_probe:
        # A list is written for the job's prompts. But a bad key or a spent quota is the whole account's.
        listed = [as_fault(fault) for fault in options.faults[:1] if fault is not None]
        return next((fault for fault in listed if fault.kind == "quota" or fault.status == 401), None)
    elif request.attempt <= len(options.faults):
        scripted = options.faults[request.attempt - 1]
    else:
        return _by_chance(options, request.prompt, request.attempt)
    return None if scripted is None else as_fault(scripted)


def _by_chance(options: Options, prompt: str, attempt: int) -> Fault | None:
    def unlucky(number: int) -> bool:
        return number > 0 and seeded(options.seed, "fault", prompt, number).random() < options.fault_rate

    if not options.fault_rate or not unlucky(attempt):
        return None
    streak = options.max_faults_in_a_row
    if streak and all(unlucky(attempt - back) for back in range(1, streak + 1)):
        return None
    chance = seeded(options.seed, "kind", prompt, attempt)
    fault = as_fault(chance.choice(options.fault_kinds))
    if fault.kind in CUTS and fault.after is None:
        return replace(fault, after=chance.randint(0, options.reasoning_tokens + options.tokens))
    return fault


def first_token_delay(options: Options, request: Request) -> float:
    rate = options.slow_start_rate
    slow = rate and seeded(options.seed, "slow", request.prompt, request.attempt).random() < rate
    return options.slow_start_delay if slow else options.first_token_delay
