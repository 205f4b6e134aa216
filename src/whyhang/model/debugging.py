"""What `--debug` shows of errors that whyhang gets over."""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger(__name__)
_CALLER = 3
"""The `stacklevel` of the `with` statement: above the generator, and above contextlib's `__exit__`."""


@contextlib.contextmanager
def suppressed(*kinds: type[BaseException]) -> Iterator[None]:
    """Ignore errors of these kinds, as `contextlib.suppress` does, and log each for `--debug`."""
    try:
        yield
    except kinds as error:
        logger.debug("Suppressed %r", error, stacklevel=_CALLER)
