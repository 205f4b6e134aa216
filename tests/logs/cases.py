from logs import network_cases, other_cases, watchdog_cases

CASES = watchdog_cases.CASES | network_cases.CASES | other_cases.CASES
