"""Openings of sentences that the words of rows and of other facts share, as templates for `Words`."""

WAITED_IN = (
    '{{ ranks | capfirst or "A rank" }} waited until the timeout'
    "{% if event.timeout_ms %} of {{ event.timeout_ms | duration_from_ms }}{% endif %} in"
)
RANKS_OR_PROCESS = "{% if ranks %}{{ ranks | capfirst }}{% elif event.pid %}Process {{ event.pid }}{% endif %}"
