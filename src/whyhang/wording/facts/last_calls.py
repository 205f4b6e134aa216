"""Mismatches that ended the job, so that nobody waits any more."""

from whyhang.knowledge.words import Words

WORDS = {
    "had_skipped": Words(
        summary="{{ others | capfirst }} skipped {{ call.op | with_article }} that {{ ranks }} made.",
    ),
    "had_run_out": Words(
        summary=(
            "{{ others | capfirst }} ran out of work and went on to {{ other_call.op | with_article }}, while "
            '{{ ranks | with_verb("was", "were") }} still in the loop.'
        )
    ),
    "aborted_for_it": Words(
        evidence=(
            '{{ ranks | with_verb("was", "were") | capfirst }} then killed by SIGABRT, as gloo does to a rank that '
            "receives too much."
        )
    ),
    "vanished_for_it": Words(
        evidence="{{ ranks | capfirst }} then ended without a Python error. Gloo aborts a rank that receives too much."
    ),
    "left_before": Words(
        evidence=(
            "{{ ranks | capfirst }} made no more calls, so nothing answered the {{ call.op }} of {{ others }} at "
            "{{ stack_or_unseen }}."
        )
    ),
    "sent_too_much": Words(
        summary="{{ ranks | capfirst }} called {{ call }}, which does not fit the {{ other_call }} of {{ others }}.",
        next_steps=["A recv needs a tensor of the size and type that is sent. Where they vary, send the size first."],
    ),
    "transferred": Words(evidence="{{ ranks | capfirst }} called {{ call }} at {{ stack_or_unseen }}."),
    "last_called": Words(evidence="{{ ranks | capfirst }} last called {{ call }} at {{ stack_or_unseen }}."),
}
