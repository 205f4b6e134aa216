"""What can be said where the evidence is thin."""

from whyhang.knowledge.next_steps import LOOK_AGAIN, NO_P2P, SAME_CALLS
from whyhang.knowledge.words import Words

WORDS = {
    "importing": Words(
        summary=(
            '{% if ranks %}{{ ranks | with_verb("is", "are") | capfirst }}{% else %}{{ who | capfirst }} is{% endif %}'
            ' still importing {{ names or "modules" }}{% if at %}, at {{ at }}{% endif %}.'
        ),
        next_steps=[
            "Wait: imports take minutes from a network file system or a busy node. If every start is this slow, put "
            "the environment on a local disk. PYTHONPROFILEIMPORTTIME=1 shows each module's time."
        ],
    ),
    # Pasted stacks in which nobody holds up the rest.
    "stacks_in_replicas": Words(
        summary=(
            "{{ everyone | capfirst }}: DataParallel's parallel_apply waits for its replica threads, of which one "
            "may have raised."
        ),
        next_steps=["Try a smaller batch: the error is often out of memory.", NO_P2P, *LOOK_AGAIN],
    ),
    "stacks_at_work": Words(
        summary="{{ everyone | capfirst }}: the stack shows no wait that is known to block. It may have been working.",
        next_steps=LOOK_AGAIN,
    ),
    "stacks_meeting": Words(
        summary="{{ everyone | capfirst }}: waiting in {{ names[0] }} for ranks that do not connect.",
        next_steps=[
            "Check that every rank starts, with the same MASTER_ADDR, MASTER_PORT and world size.",
            *LOOK_AGAIN,
        ],
    ),
    "stacks_differ": Words(
        summary="{{ everyone | capfirst }}: waiting in different calls ({{ names }}).", next_steps=LOOK_AGAIN
    ),
    "dissents": Words(summary="{{ who | capfirst }} alone is in {{ call.op }}.", next_steps=[SAME_CALLS]),
    "stacks_agree": Words(
        summary=(
            "{{ everyone | capfirst }}: all wait in the same {{ names[0] }}. A link is broken, or they are out of step."
        ),
        next_steps=[NO_P2P, *LOOK_AGAIN],
    ),
    "stacks_waiting": Words(
        summary=(
            '{{ everyone | capfirst }}: in {{ names.joined(" or ") }}, so probably waiting for a peer. Only the '
            "other ranks' stacks can say which."
        ),
        next_steps=LOOK_AGAIN,
    ),
    # Ranks and nodes that are out of sight.
    "no_record": Words(
        summary="{{ ranks | capfirst }} left no record, and everyone else is waiting.",
        next_steps=[
            (
                "Read the end of their logs, and `dmesg` on their nodes."
                "{% if not is_launched %} Next time, start under `whyhang run`.{% endif %}"
            )
        ],
    ),
    "out_of_sight": Words(
        summary=(
            '{% if ranks %}The ranks seen here are waiting, and {{ ranks | with_verb("is", "are") }} out of sight.'
            "{% else %}What is seen here waits for a Ray process that is out of sight.{% endif %}"
        ),
        next_steps=[
            (
                "{% if is_launched %}See what the other nodes report{% else %}Look at the other nodes too{% endif %}. "
                "With whyhang on every node and one shared `--dir`, each gets the whole answer."
            )
        ],
    ),
    "blind": Words(
        summary=(
            '{% if ranks and names %}{{ ranks | with_verb("has", "have") | capfirst }} {{ names }}. The others\' '
            "stacks cannot be read."
            "{% else %}The job's stacks cannot be read, so there is no telling what it does or waits for.{% endif %}"
        ),
        next_steps=['{{ stacks_remedy or "Start the job under `whyhang run`." }}'],
    ),
    "sleeping": Words(evidence="{{ everyone | capfirst }}: {{ sleep }}."),
    "srun_client": Words(
        summary="Only srun's client is seen here: the tasks that it starts are not below it.",
        next_steps=[
            "Put whyhang inside: `srun whyhang run -- COMMAND`. For this job, run `whyhang attach --slurm JOBID`."
        ],
    ),
    "lone_agent": Words(
        summary="The launcher is waiting for its other nodes, which are out of sight.",
        next_steps=["See that every node was started, with the same address and port, and under one shared `--dir`."],
    ),
    "nothing_seen": Words(
        summary="Nothing in this evidence shows what the job is waiting for.",
        next_steps=[
            (
                "{% if is_launched %}Read the end of its log, and `py-spy dump --native` of its processes while it "
                "is stuck"
                "{% elif is_live %}Start the job under `whyhang run`"
                "{% else %}Start the job under `whyhang run`, or run `whyhang attach` while it is stuck{% endif %}."
            )
        ],
    ),
    "worlds": Words(
        summary=(
            "This job has {{ number }} separate worlds. The ranks named here are of the one that process {{ pids }} "
            "is in, of size {{ total }}."
        )
    ),
}
