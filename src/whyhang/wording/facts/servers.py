"""Servers inside the job, and their clients."""

from whyhang.knowledge.words import Words

_OUTLAST_A_REST = (
    "Give `init_process_group` or `new_group` a `timeout` that is longer than any rest, or have the server's rank send "
    "an empty message now and then."
)

WORDS = {
    "rest_has_a_time_out": Words(
        summary=(
            'The server has no request. {{ everyone | with_verb("waits", "wait") | capfirst }} for the next in '
            "{{ names[0] }}{% if at %} at {{ at }}{% endif %}, which fails "
            "{% if number %}after {{ number | duration }} without one"
            "{% else %}if none comes within its time-out (by default 10 min on NCCL, and 30 min on gloo){% endif %}. "
            + _OUTLAST_A_REST
        )
    ),
    "timed_out_at_rest": Words(
        summary=(
            "The server had no request when it was last seen. {{ everyone | capfirst }} waited for the next in "
            "{{ names[0] }}, until that timed out{% if number %} after {{ number | duration }}{% endif %}."
        ),
        next_steps=[_OUTLAST_A_REST],
    ),
    "may_await_a_request": Words(
        summary=(
            'The server has no request, and {{ everyone | with_verb("waits", "wait") }} in {{ names[0] }}. That may be '
            "for the next one."
        ),
        next_steps=["Send it a short request. If that is answered, it is not stuck."],
    ),
    "may_await_an_event": Words(
        summary="A handler streams its answer, and waits for the next part at {{ at }}. There may be nothing to send.",
        next_steps=["If its client expects more by now, find the code that should produce it."],
    ),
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
