"""The former home of `explain_abort`."""

from whyhang.analysis.live.causes.aborts import explain_abort

__all__ = ["explain_abort"]
