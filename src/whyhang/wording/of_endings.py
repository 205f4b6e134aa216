"""Errors, deaths and time-outs: the causes `rank_died` and `swallowed_exception`, and their victims."""

from whyhang.knowledge.next_steps import ALL_LOGS, LOOK_AGAIN, RERUN, SAME_CALLS, TAKE_STACKS
from whyhang.knowledge.words import Words

_WHO = (
    "{% if ranks %}{{ ranks | capfirst }}"
    "{% elif who %}{{ who | capfirst }}"
    "{% elif is_live %}The job"
    "{% elif event.task %}Slurm task {{ event.task }}"
    "{% elif event.pid %}Process {{ event.pid }}"
    "{% else %}A rank{% endif %}"
)
_HOST_MEMORY = [
    (
        "Confirm that the host ran out of memory: `dmesg -T | grep -i 'killed process'`, or `sacct -o "
        "JobID,State,MaxRSS`."
    ),
    (
        "Ask for more memory, or use less: fewer DataLoader workers, less offloading, one copy of the model at load "
        "time."
    ),
]
_GIVE_A_TIME_OUT = "Fix that error, and give the wait a time-out so that the next one is raised."
_SKIP_TOGETHER = "Let the error end the job, or have all ranks agree to skip the step with an all_reduce of a flag."
_WAITED = (
    '{{ ranks | capfirst or "A rank" }} waited until the timeout'
    "{% if event.timeout_ms %} of {{ event.timeout_ms | duration_from_ms }}{% endif %} in"
)
_OWN_WORK = ["If {{ ranks }} has long work of its own, do it before the job or raise the timeout.", *LOOK_AGAIN]

_MISMATCH = Words(
    summary=(
        "The ranks gave one collective different sizes, or called different ones: a mismatch. The rank that "
        "fails is only the one that noticed."
    ),
    next_steps=[
        SAME_CALLS,
        RERUN,
        (
            "{% if from_logs %}TORCH_DISTRIBUTED_DEBUG=DETAIL prints each rank's call, but crashes DDP on gloo "
            "in torch 2.13.{% endif %}"
        ),
    ],
)

WORDS = {
    "lines": Words(),
    "also": Words(evidence='{{ parts | join("; ") }}'),
    "raised": Words(
        summary=(_WHO + " died of {{ error }}."), evidence="{% if stack %}It was raised at {{ stack }}.{% endif %}"
    ),
    "several_faults": Words(
        summary="Neither follows from the other.",
        next_steps=["Fix each of these errors; what any other rank and the launcher print follows from them."],
    ),
    "worker_died": Words(summary="A DataLoader worker{% if ranks %} of {{ ranks }}{% endif %} died."),
    "worker_timeout": Words(summary="A DataLoader worker{% if ranks %} of {{ ranks }}{% endif %} timed out."),
    "size_mismatch": _MISMATCH,
    "nccl_mismatch": _MISMATCH,
    "model_differs": Words(
        summary=(
            "DDP found that the ranks built different models, or were in different collectives: a mismatch. The rank "
            "that fails is only the one that noticed."
        ),
        next_steps=[
            "Build the same model on every rank. Look for a size or a layer that depends on the rank or its data."
        ],
    ),
    "received_object": Words(
        summary="That was while receiving an object, so the sender may be at fault.",
        next_steps=["See whether an earlier collective was made by some ranks only: this one then gets its bytes."],
    ),
    "every_rank": Words(summary="That holds for every rank in the log, so no one rank is to blame."),
    "followed": Words(
        evidence='{{ ranks | capfirst }} only failed, or {{ ranks | by_count("was", "were") }} ended, after that.'
    ),
    "ended": Words(
        summary=(
            "{% if ranks %}{{ ranks | capfirst }}"
            "{% elif who %}{{ who | capfirst }}"
            "{% elif event.local %}Local rank {{ event.local }}"
            "{% elif event.index %}Local rank {{ event.index }}"
            "{% elif event.tasks %}Slurm task {{ event.tasks }}"
            "{% elif is_live %}The job"
            "{% else %}A rank{% endif %}"
            "{% if from_logs and hosts %} on {{ hosts }}{% endif %}"
            " {{ status }}"
            "{% if from_logs and total is not none %} (exit code {{ total }}){% endif %}."
        )
    ),
    "its_end": Words(evidence="{{ ranks | capfirst }} {{ status }}."),
    "exited": Words(next_steps=["Read the end of its own output."]),
    "killed": Words(
        next_steps=["If nobody sent that signal, set PYTHONFAULTHANDLER=1 to see the line on which it crashes."]
    ),
    "sigbus": Words(
        next_steps=["Check that shared memory is not full (`df -h /dev/shm`); in Docker, raise --shm-size."]
    ),
    "sigkill": Words(
        summary="That is mostly the OOM killer, when the host runs out of memory.", next_steps=_HOST_MEMORY
    ),
    "host_oom": Words(
        summary=(
            "The host ran out of memory, and the OOM killer ended a process with SIGKILL."
            "{% if others %} {{ others | capfirst }} alone reports no wait, so it was probably that one.{% endif %}"
        ),
        next_steps=_HOST_MEMORY,
    ),
    "crash": Words(
        summary='{{ ranks | capfirst or "A process" }} crashed in native code.',
        next_steps=["Start from the library at the top of the stack that follows that line."],
    ),
    "no_reason": Words(
        summary="The log does not say why.",
        next_steps=[("The error is printed above the launcher's summary, or on another node. " + ALL_LOGS), RERUN],
    ),
    "watchdog_abort": Words(summary="A rank that waited until its watchdog's timeout ends so, and is then a victim."),
    "end_together": Words(next_steps=["Give every rank the same number of steps, and end with a barrier."]),
    "end_the_others": Words(next_steps=["Use a launcher that ends the other ranks when one fails, as torchrun does."]),
    "ended_later": Words(
        summary="{{ ranks | capfirst }} {{ who.exit }}, after something else had gone wrong.",
        next_steps=["Read the job's output from the first error on, on every node."],
    ),
    "node_lost": Words(
        summary="Node {{ names }}, with {{ ranks }}, reported and then fell silent.",
        next_steps=[
            (
                "See whether {{ names }} is up and can reach the shared folder, and read its `dmesg`. If not, run "
                "without it."
            )
        ],
    ),
    "job_failed": Words(
        summary="The job {{ status }}, and no process seen here failed of its own accord.",
        next_steps=["Read the job's own output, from the first error on."],
    ),
    "echo": Words(evidence="{{ who | capfirst }} {{ who.exit }}."),
    # Aborts.
    "aborted": Words(
        summary=(
            '{{ ranks | with_verb("was", "were") | capfirst }} killed by SIGABRT. That may be a crash, or what '
            "another rank's mistake in a collective leads to."
        )
    ),
    "read_its_log": Words(
        next_steps=[
            (
                "Its last output says why, and `whyhang explain` on the job's log reads it. If that is "
                "`op.preamble.length`, the ranks passed different sizes to one collective: pad to a common size, or "
                "exchange the sizes first."
            )
        ]
    ),
    "failed_in": Words(
        evidence=(
            "{{ ranks | capfirst }} last called {{ call }}, collective {{ number }} of {{ group }}, at "
            "{{ stack_or_unseen }}"
            "{% if other_call %}; it used to call {{ other_call }}{% endif %}."
        )
    ),
    "received_too_much": Words(
        evidence=(
            '{{ ranks | with_verb("was", "were") | capfirst }} killed by SIGABRT, as gloo does to a rank that '
            "receives too much."
        ),
        next_steps=[SAME_CALLS],
    ),
    # Errors that were caught or parked.
    "had_error": Words(summary=(_WHO + " {{ error.as_predicate }},")),
    "error_caught": Words(summary="and caught the error and went on without the others.", next_steps=[_SKIP_TOGETHER]),
    "error_parked": Words(
        summary="and the error was stored and never raised, so others wait for what it cut short.",
        next_steps=[_GIVE_A_TIME_OUT],
    ),
    "error_ended_thread": Words(
        summary="and the error ended a thread that others wait for.", next_steps=[_GIVE_A_TIME_OUT]
    ),
    "error_ended_task": Words(
        summary="and the error ended an asyncio task that others wait for.",
        next_steps=[
            ("Fix that error. Await the task, or start it in an `asyncio.TaskGroup`, so that the next one is raised.")
        ],
    ),
    "error_in_reference": Words(
        summary="and is now idle: Ray keeps the error until someone gets that call's result.",
        next_steps=[
            ("Fix that error. Pass all the actors' references to one `ray.get` or `ray.wait`, which sees it at once.")
        ],
    ),
    "error_fatal": Words(
        summary="and the error ended a child process that others wait for.", next_steps=[_GIVE_A_TIME_OUT]
    ),
    "error_held_up": Words(
        summary="and its clean-up is stuck, so the error was never printed.",
        next_steps=[
            (
                "Fix that error. Make no collective, and wait for nothing, in a `finally` or `except` that one rank "
                "can reach alone."
            )
        ],
    ),
    "handling": Words(
        evidence=(
            '{{ ranks | with_verb("is", "are") | capfirst or "It is" }} handling {{ error.as_noun }}, raised at '
            "{{ stack_or_unseen }}."
        )
    ),
    "caught": Words(
        summary=(
            'and carried on while {{ ranks or "the others" }} timed out waiting.'
            "{% if others %} {{ others | capfirst }} alone reports no timeout, so it was probably that "
            "one.{% endif %}"
        ),
        next_steps=[_SKIP_TOGETHER],
    ),
    "caught_last": Words(
        summary="and no progress follows. If it skipped a step alone, the others wait for it.", next_steps=[RERUN]
    ),
    "origin": Words(
        evidence=(
            "{{ error.as_noun }} was raised at {{ stack_or_unseen }}"
            "{% if error.thread %}, in {{ error.thread }}{% endif %}"
            "{% if at and branch %}, and caught by the `try` at {{ at.file }}:{{ branch.line }}{% endif %}"
            "{% if number is not none %} ({{ number }} times){% endif %}."
        )
    ),
    "evidence_of": Words(),
    "allocator": Words(
        evidence="The CUDA allocator of {{ ranks }} has run out of memory ({{ number }} times), and the job went on."
    ),
    # Victims.
    "timed_out": Words(summary=(_WAITED + ' {{ names or "a collective" }}.')),
    "timed_out_apart": Words(summary=(_WAITED + " different collectives ({{ names }}).")),
    "timed_out_in": Words(
        summary=(
            _WAITED + " {{ event.op }}{% if event.seq %}, collective {{ event.seq }}{% endif %}"
            "{% if names %} of group {{ names }}{% endif %}"
            "{% if number is not none %} (one element, as in a barrier){% endif %}."
        )
    ),
    "folded": Words(
        summary="That makes it a victim, and the log cannot say of whom.",
        next_steps=[
            (
                "{% if event.limit %}Only {{ event.limit }} such lines were read: pass fewer nodes' logs."
                "{% else %}Ray folded lines that differ only in their numbers, so silence proves nothing: set "
                "RAY_DEDUP_LOGS=0.{% endif %}"
            ),
            *LOOK_AGAIN,
        ],
    ),
    "waited_apart": Words(
        summary="They are victims or waited for each other; the log cannot say who went wrong first.",
        next_steps=[
            RERUN,
            "Or set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and explain the dumps.",
            TAKE_STACKS,
        ],
    ),
    "alone_silent": Words(
        summary="{{ ranks | capfirst }} alone reports no timeout, so it probably never arrived.", next_steps=_OWN_WORK
    ),
    "waits_too": Words(
        summary=(
            "{{ ranks | capfirst }} reports no timeout, but {% if others %}it waits too"
            "{% else %}a stack without a label, which may be its own, waits too{% endif %}"
            ". The log cannot say for whom."
        ),
        next_steps=[*LOOK_AGAIN, ALL_LOGS],
    ),
    "in_two_backends": Words(
        summary=(
            'That was in NCCL, while {{ ranks or "the others" }} timed out in gloo: they are in different collectives.'
        ),
        next_steps=[SAME_CALLS, RERUN],
    ),
    "said_finished": Words(
        summary="{{ ranks | capfirst }} says that it had finished: it ran out of work first.", next_steps=_OWN_WORK
    ),
    "victims_only": Words(
        summary=(
            "A rank that reports a timeout is a victim, and {% if from_logs %}the log cannot say"
            "{% else %}nothing here says{% endif %} of whom."
        ),
        evidence=(
            "{% if ranks %}No timeout is shown for {{ ranks }}: late, stopped early, or not in this "
            "evidence.{% endif %}"
        ),
        next_steps=[*LOOK_AGAIN, ALL_LOGS],
    ),
    "gil_kept": Words(evidence='In {{ ranks or "a rank" }}, a thread kept the GIL: {{ line }}'),
    "sizes_differ": Words(evidence="The ranks give {{ number }} different sizes for it."),
    "wait_place": Words(evidence="{% if at %}The wait is at {{ at }}, in {{ at.function }}.{% endif %}"),
    "last_progress": Words(evidence="The last progress: {{ line }}"),
    "lost_peer": Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} lost the connection to a peer'
            "{% if event.peer %} at {{ event.peer }}{% endif %}: another rank exited, finished early or was killed"
            "{% if others %}. {{ others | capfirst }} alone reports no such error"
            "{% else %}, or a link broke{% endif %}."
        ),
        next_steps=[
            "Read the end of the other ranks' logs, and `dmesg -T` on their hosts for a kill for memory.",
            "If the peer simply finished first, give the ranks equally many batches and end with a barrier.",
            ALL_LOGS,
        ],
    ),
    "nccl_error": Words(
        summary='{{ ranks | capfirst or "A rank" }} got an error from NCCL, which does not say where the fault lies.',
        next_steps=["Rerun with NCCL_DEBUG=INFO: its WARN lines say which call failed."],
    ),
    "nccl_misused": Words(
        summary='NCCL refused a call of {{ ranks or "a rank" }} as invalid, which is the program\'s fault.',
        next_steps=[
            ("Give each rank a GPU of its own, with torch.cuda.set_device(local_rank), before the first collective."),
            "Rerun with NCCL_DEBUG=WARN, which says what was invalid.",
        ],
    ),
    "last_error": Words(summary="Its last warning was: {{ event.reason }}"),
    "cuda_in_nccl": Words(
        next_steps=["A CUDA call failed inside it: check free GPU memory, and that the driver is new enough."]
    ),
    "relayed": Words(summary="A worker failed, and its parent says only {{ error }}."),
    "worker_lost": Words(
        summary=(
            "{% if ranks %}{{ ranks | capfirst }}"
            "{% elif event.pid %}Worker {{ event.pid }}"
            "{% else %}A worker{% endif %}"
            " died without an error, as one does that is killed or crashes."
        ),
        next_steps=["Read that worker's own log.", *_HOST_MEMORY],
    ),
    "task_failed": Words(
        summary="Slurm ended the job because one of its tasks failed. The log does not say which, or why.",
        next_steps=["Read the end of each task's log. `sacct -j JOB` has the exit code."],
    ),
    "node_failed": Words(
        summary=(
            "Slurm ended the job because {% if hosts %}node {{ hosts }}{% else %}one of its nodes{% endif %} failed."
        ),
        next_steps=["Resume from the last checkpoint, without that node (--exclude). `sinfo -R` says why it is down."],
    ),
}
