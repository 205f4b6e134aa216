"""Sends one message through Apprise. It runs as a process of its own, and is given the URLs on its stdin."""

import json
import sys

import apprise


def main() -> str | None:
    """Send the message, and return what went wrong. That leaves out the URL, which holds a secret."""
    message = json.load(sys.stdin)
    failures = []
    for url in message["urls"]:
        service = apprise.Apprise()
        scheme = url.partition("://")[0]
        if not service.add(url):
            failures.append(f"Apprise cannot read the {scheme} URL")
        elif not service.notify(title=message["title"], body=message["body"]):
            failures.append(f"the {scheme} service did not take it")
    return "; ".join(failures) or None
