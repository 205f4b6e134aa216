"""The order of precedence among failure signals.

One fault leaves many traces. A signal can follow from any signal in an earlier tier, so of those that the evidence
shows, the first is reported as the root cause. Within a tier, a row's `position` decides.
"""

from enum import IntEnum, auto


class Tier(IntEnum):
    """A group of failure signals, with the reason for its place. The first tier has the highest precedence."""

    # Explanations: each may have been the first thing to go wrong.

    HARDWARE_FAULT = auto()
    """The kernel says that a GPU of the job has failed. Any error, death or time-out can follow from that."""
    DETECTED_MISMATCH = auto()
    """Torch or NCCL found that the ranks' calls differ. The rank that then dies is only the one that noticed."""
    LOADER_FAILURE = auto()
    """A DataLoader's worker failed. Its rank dies of an error that only passes this on."""
    OWN_ERROR = auto()
    """A rank died of an error of its own. That says why, where an exit status only says that it ended."""
    CAUGHT_ERROR = auto()
    """A rank caught an error and went on. It is ended later with the others, so this comes before any death."""
    DEATH = auto()
    """A process or a node ended without an error. Its peers then report broken links and lost stores."""
    HOST_TROUBLE = auto()
    """The kernel reports trouble that may be from another time or job. A rank's own end is surer than that."""
    NCCL_WARNING = auto()
    """NCCL names what it could not set up or use. One fault often prints several, so the most specific is first."""
    BROKEN_LINK = auto()
    """A transfer or a connection failed. A peer that has died, or that could not set NCCL up, looks the same."""
    CUDA_FAILURE_IN_NCCL = auto()
    """A CUDA call inside NCCL failed. That is the least specific of NCCL's warnings."""
    FAILED_RENDEZVOUS = auto()
    """The ranks did not meet. That also happens when one of them has failed before it got there."""
    EARLY_DEPARTURE = auto()
    """A rank was aborted or had finished. An abort is also how a rank ends that waited, or met another's mistake."""
    LATE_RANK = auto()
    """A stack or a library's report shows who had not arrived. Each earlier tier would also say why not."""
    COUNTS_DIFFER = auto()
    """The ranks' counts of collectives differ. Who is late is inferred from them, where the tier before states it."""
    RAS_REPORT = auto()
    """NCCL's RAS service finds a rank missing or behind. It sees one moment, from outside the job's own code."""

    # Symptoms: each is reported only where nothing explains it.

    TIME_OUT = auto()
    """A rank waited in vain. The job is torn down after that, which brings about most of the later tiers."""
    PREEMPTION = auto()
    """The scheduler took the nodes away. Lost stores and lost peers follow from that, but a time-out does not."""
    UNFINISHED_START_UP = auto()
    """Ranks were still trying to meet. That says more than their stacks, or than how they were ended."""
    PASTED_STACKS = auto()
    """Stacks show where the ranks were, and single none out. They were taken before the job was ended."""
    LOST_PEER = auto()
    """Some peer has failed or gone. That says more than the exit status of the ranks that noticed."""
    PROCESS_STATE = auto()
    """A process or a GPU is seen to stand still. That may be why somebody then ended the job."""
    ENDED_FROM_OUTSIDE = auto()
    """A scheduler or a user ended the job. The errors and exit statuses of the next tier follow from that."""
    UNEXPLAINED_FAILURE = auto()
    """Something failed, and nothing says why. The signal that says the most is first."""
    ENGINE_WAIT = auto()
    """Ray or vLLM says that it waits. Both say so during a slow, healthy start too."""
    HINT = auto()
    """Something is amiss on the machine that need not have harmed this job."""
    LOG_END = auto()
    """How far a log gets that shows nothing wrong. The latest stage of a job is first."""

    @property
    def is_symptom(self) -> bool:
        """Whether the signals of this tier are reported only where no other explains them."""
        return self >= Tier.TIME_OUT
