"""Servers inside the job, and their clients."""

from whyhang.knowledge.words import Words

WORDS = {
    "other_clients": Words(
        evidence=(
            '{{ everyone | with_verb("waits", "wait") | capfirst }} for {{ who.awaits }}'
            "{% if stack %} at {{ stack }}{% endif %}."
        )
    ),
    "no_rpc_handler": Words(summary="No worker is seen to run a function for it."),
    "server_idle": Words(
        summary="It is connected to {{ who }}, which is handling no request.",
        next_steps=[
            "See whether the handler ended without an answer, or the client has yet to send all of its request. Give "
            "the call a time-out."
        ],
    ),
    "server_tasks_unseen": Words(
        summary="It is connected to {{ who }}, whose event loop is at rest and whose tasks are not seen.",
        next_steps=[
            "An `async` handler there may be awaiting something. "
            "{% if is_launched %}Print the server's `asyncio.all_tasks()`"
            "{% else %}Start the job under `whyhang run`, which shows what each task awaits{% endif %}."
        ],
    ),
    "server_unread": Words(
        summary="It is connected to {{ who }}, which shows no Python stack.",
        next_steps=["Read that server's log, and give the call a time-out."],
    ),
    "lock_left_held": Words(
        next_steps=[
            "No running call is seen to hold this lock, so an earlier one may have returned or raised without "
            "releasing it. Take it in a `with` everywhere."
        ]
    ),
}
