from logs import ending_cases, label_cases, network_cases, other_cases, reason_cases, watchdog_cases

_TABLES = [m.CASES for m in (watchdog_cases, network_cases, other_cases, reason_cases, label_cases, ending_cases)]
CASES = {name: case for table in _TABLES for name, case in table.items()}
assert len(CASES) == sum(map(len, _TABLES)), "Two cases have one name."
