"""Collectives, transfers and rendezvous: the causes `collective_mismatch`, `group_cycle`, `rendezvous` and the like."""

from whyhang.wording.steps import GET_INSIDE, RERUN, SAME_CALLS
from whyhang.wording.templates import Words

_AGREE = "with an all_reduce of a flag"
_AT = "{branch} at line {branch:line}"
_IDLE = (
    "that others wait in, and {ranks:=has/have} nothing unfinished: {ranks:=its host is/their hosts are} stuck, or "
    "busy, outside any collective."
)
_ITS_LOG = (
    "Read the end of the log of {ranks}.[{launched}| If the job still runs, `whyhang attach` beside it shows the line; "
    "so does `whyhang run` next time.]\n[{logged}If it has long work of its own, raise the timeout.]"
)
_ON = "[ on {group}]"

WORDS = {
    "waiting": Words(shows="[{who:line}: ]{Crowd:waits/wait} in {call:peer}[, collective {number} of {group}][, at "
        "{stack}][; the host has run on to {at} {at:function}]."),
    "standing": Words(shows="[{who:line}: ]{Crowd:is/are} at {stack}."),
    "waiting_elsewhere": Words(shows="{Crowd:waits/wait} in other collectives."),
    "held_up": Words("{Crowd:waits/wait} in {names: or }."),
    "same_for": Words("The same holds for {ranks}."),
    "counted": Words(tries=RERUN),
    "gpus": Words(shows="{gpus}"),
    "check": Words(shows="{check:finding}", tries="[{check:remedy}]"),
    # Ranks that disagree.
    "size": Words("{Ranks} called {call}, where {others} called {other_call}."),
    "differs": Words("{Ranks} called {call:apart}, where {others} called {other_call:apart}."),
    "added": Words(f"{{Ranks}} called {{call:a}}{_ON} that {{others}} did not."),
    "skipped": Words(
        f"{{Others}} skipped {{call:a}}{_ON} that [{{ranks}} made, {{number}} collectives before the job "
        "blocked|{ranks:is/are} waiting in]."),
    "ran_out": Words("{Others} ran out of work and went on to {other_call:a}, while {ranks:is/are} still in the loop."),
    "more_turns": Words("{Ranks} went round a loop more often than before, and called {call:a} that {others} did not."),
    "same_turns": Words(tries="Every rank must go round this loop equally often. Agree on the count first, with an "
        "all_reduce of its maximum."),
    "left_its_pattern": Words("{Ranks} skipped {call:a} that had always come next, and went on without it."),
    "parted": Words(shows="At collective {number} of {group}, {ranks} called {call} at {stack:always}."),
    "paired_wrongly": Words(tries="The last {number} collectives paired wrongly, so results since then are wrong: "
        "discard them."),
    "history_wrapped": Words(shows="The ranks were out of step where the history begins. If it is torch's Flight "
        "Recorder, TORCH_FR_BUFFER_SIZE (before torch 2.8, TORCH_NCCL_TRACE_BUFFER_SIZE) makes it longer."),
    "waiting_apart": Words("The ranks wait in different places, and their stacks do not show which of them left the "
        "others.", tries="Look for a condition between those lines that can differ by rank.\n"
        f"{GET_INSIDE}, to compare the calls of every group and find the first that differs."),
    "two_threads": Words("{Who} made one of these calls: two threads race for their order on {group}.",
        "{Who} issued {call} as collective {number}[, at {stack}].",
        tries="Give that thread a group of its own from `new_group()`, such as the `process_group` of `async_save`. Or "
        "wait for it before the next collective."),
    "same_calls": Words(tries=SAME_CALLS),
    "same_size": Words(tries="Every rank must pass the same size and type here. Pad to a common size, or exchange "
        "the sizes first."),
    "leave_together": Words(tries=f"Ranks must leave the loop together: agree on {_AT} {_AGREE}."),
    "same_batches": Words(tries="Give every rank the same number of batches (pad or drop the rest), agree on when to "
        f"stop {_AGREE}, or wrap the loop in DDP's `model.join()`."),
    "later_break": Words(tries=f"If it left the loop by {_AT}, have all ranks agree on that condition first."),
    "handler_jumps": Words(tries="An error caught at line {branch:line} jumps over this call. Let it end the job, or "
        f"have all ranks agree to skip the step {_AGREE}."),
    "branch_jumps": Words(
        tries=f"Every rank must make this call, and {_AT} jumps over it. Let all ranks agree on that "
        "condition first."),
    "some_branch_jumps": Words(tries="Every rank must make this call, and the branches at lines {names: and } can jump "
        "over it. Find which was taken, and let all ranks agree on its condition first."),
    "branch_encloses": Words(
        tries=f"Every rank must make this call. Move it out of {_AT}, or have all ranks take that "
        "branch together."),
    "every_backward": Words(tries="Every rank must run this backward pass, with a gradient for every parameter. If "
        "some go unused, give DDP `find_unused_parameters=True`."),
    "framework": Words("[In that call, {framework:doing}.]", tries="[{framework:advice}]"),
    "finished_early": Words("{Ranks} finished early."),
    "steps": Words(shows="Optimizer steps: {parts:, }."),
    "made": Words("{ranks} made {number}"),
    "stop_together": Words(tries=f"[Every rank must get past {_AT} the same way|Give every rank the same number of "
        f"batches, or agree on when to stop {_AGREE}]."),
    # Cycles and transfers.
    "cycle": Words("{Ranks} wait for each other: {parts}[{number:known}; and so on]."),
    "link": Words("{ranks} in [{call:op} on {group}|{call:peer}]"),
    "one_order": Words(tries="Make all ranks enter these groups' collectives in one order."),
    "pair_transfers": Words(tries="Pair each send with a recv: let every other rank receive first, or use "
        "`batch_isend_irecv`."),
    "one_queue": Words(shows="{Ranks} has issued the {call:op} that a peer waits for, but behind its {other_call:op} "
        "with another rank. From torch 2.15, `nccl` runs a group's sends and receives in order.",
        tries='Issue the two in one `batch_isend_irecv`, or use the backend "nccl-lazy", which keeps each pair of '
        "ranks apart."),
    "other_half": Words(tries="Find why {ranks} went on without its half of this {call:op}."),
    "same_branch": Words(tries="Every member of the group must [get past {branch} the same way.|make this call. Look "
        "for a condition that differs by rank.]"),
    "unequal_transfer": Words("A send and its recv differ in size or type: {parts:, and }.",
        tries="Both sides must pass the same size and type. Pad to a fixed size, or send the shape first."),
    "is_in": Words("{ranks} is in {call:peer}"),
    # Everyone has arrived, or some have fallen behind.
    "all_wait": Words("All ranks wait [in the same {call:op}|on the same line, for their GPUs]. Either the link "
        "between them is broken, or they got out of step earlier.", tries="`whyhang doctor` tests the link."),
    "get_inside": Words(tries=f"{GET_INSIDE}, so that their calls can be compared."),
    "all_entered": Words("[{Ranks} have all entered the same {call:op}, and nothing moves. No rank is to blame; the "
        "rest wait behind them.|Every member has entered the same {call:op}, and nothing moves. No rank is to blame.]"),
    "both_posted": Words("The send and the recv between {ranks} are both posted, and nothing moves. No rank is to "
        "blame.", tries="Check that the send and the recv have the same tag, group and size."),
    "first_collective": Words(shows="This is the group's first collective, in which its ranks set up their "
        "communicator."),
    "rooted": Words(tries="Check that every member gives this {call:op} the same `src` or `dst`, which we cannot see."),
    "links": Words(tries="Run `whyhang doctor` on these nodes: it tests the links, and tries the known workarounds."),
    "still_running": Words("Every member has issued the same operation, and data or earlier GPU work is still under "
        "way.", tries="Nothing, if this is meant to take long."),
    "lately_moving": Words("The ranks moved a moment ago, and were last seen in collectives.",
        tries="Nothing, if it keeps printing. If it has just stopped, look again in a moment."),
    "finished_by": Words(shows="{Ranks} finished {call}, collective {number} of {group}, which {others} did not."),
    "finished_on_some": Words("{Call:a} finished on some ranks and not on most: a link may have failed while it ran."),
    "overtaken": Words("{Ranks} never finished {names:a} that {ranks:=its/their} peers did: a failed GPU, or a "
        "failed watchdog.",
        tries="Look for a CUDA error in the log of {ranks}, and for Xid lines in `dmesg` on "
        "[{hosts}|{ranks:=its node/their nodes}].\nIf it is the same GPU next time, run without it. If not, rerun "
        "with CUDA_LAUNCH_BLOCKING=1."),
    "never_issued": Words(f"{{Ranks}} never issued the [{{call:op}}|call] {_IDLE}", tries=_ITS_LOG),
    "never_answered": Words(f"{{Ranks}} never issued the other half of {{call:a}} {_IDLE}", tries=_ITS_LOG),
    "last_issued": Words(shows="{Ranks} finished collective {number} of {group}[, {call:a} at {stack}], and issued "
        "no more there."),
    "blurred": Words("These dumps were taken at different moments, and collectives finished in between: they do not "
        "show a hang.", tries="Dump every rank once the job has stopped moving, into an empty folder."),
    # Rendezvous.
    "no_connection": Words("Every rank is in {call:op}, but they do not connect.",
        tries="Check that all ranks use one address, port and world size, and that GLOO_SOCKET_IFNAME and "
        "NCCL_SOCKET_IFNAME name an interface that the others can reach: `whyhang doctor` tests it."),
    "told_otherwise": Words("Every rank is in {call:op}, but {ranks} got another address or world size.",
        tries="Give every rank the same address, port and world size. Choose a free port once, before they start."),
    "told": Words(shows="{Ranks}: world size {number}[, at {names}]."),
    "other_members": Words("{Ranks:waits/wait} in {call:op} for {others}, which went to {call:a} with other members."),
    # torch 2.13, `_process_group_name`.
    "named_apart": Words("{Ranks} wait in new_group for the same members, but have not made equally many groups "
        "before. Torch names a group by that count, so they do not meet."),
    "count_together": Words(tries="Have every rank call new_group for every group, in the same order, and without "
        "`use_local_synchronization`."),
    "went_elsewhere": Words("{Ranks:waits/wait} in {call:op} for {others}, which went to {other_call:a} instead."),
    "asked_for": Words(shows="New group {number} of {ranks} is for {others}."),
    "same_groups": Words(tries="Every rank must call new_group for every group, in the same order, even for groups "
        "that it is not in."),
    "init_first": Words(tries="Every rank must call init_process_group before any goes on."),
    "never_started": Words("{Ranks} never started: the world size is {total}, and {number} arrived.",
        "[More than one process says that it is {others}.]",
        "Start as many processes as the world size, each with a rank of its own, or lower the size."),
}  # fmt: skip
