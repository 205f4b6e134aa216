"""Sends one message through Apprise. It runs as a process of its own, and is given the URLs on its stdin."""

import json
import sys

import apprise


def main() -> str | None:
    """Returns what went wrong, without the URL: it holds a secret."""
    message, failures = json.load(sys.stdin), []
    for url in message["urls"]:
        service, scheme = apprise.Apprise(), url.partition("://")[0]
        if not service.add(url):
            failures.append(f"Apprise cannot read the {scheme} URL")
        elif not service.notify(title=message["title"], body=message["body"]):
            failures.append(f"the {scheme} service did not take it")
    return "; ".join(failures) or None
