from logs import (
    context_cases,
    ending_cases,
    label_cases,
    nccl2_cases,
    network_cases,
    other_cases,
    reason_cases,
    stream_cases,
    watchdog_cases,
)

_MODULES = (
    watchdog_cases,
    nccl2_cases,
    stream_cases,
    network_cases,
    other_cases,
    reason_cases,
    label_cases,
    context_cases,
    ending_cases,
)
_TABLES = [module.CASES for module in _MODULES]
CASES = {name: case for table in _TABLES for name, case in table.items()}
assert len(CASES) == sum(map(len, _TABLES)), "Two cases have one name."
