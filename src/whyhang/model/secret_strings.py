"""Hiding the quoted strings of a line that names a credential. Which of them is the secret cannot be known."""

import re

HIDDEN = "<hidden>"

_BODY = (
    r"(?P<quote>\"\"\"|'''|[\"'])"
    r"(?P<body>(?:[^\"'\\]+|\\.?|(?!(?P=quote))[\"'])*)"
    r"(?P<close>(?P=quote)?)"
)
"""A quoted string, or one that was cut short. The pattern always matches, and so never backtracks."""
_PREFIX = r"(?:[rbuf]|r[bf]|[bf]r)"
_IN_SOURCE = re.compile(rf"(?P<comment>#[^\n]*)|(?P<prefix>(?<!\w){_PREFIX})?{_BODY}", re.I | re.S)
# An apostrophe opens no string. Nor does the quote that `subprocess` puts around a list: Command '['ls', '-l']'.
_IN_PROSE = re.compile(rf"(?<![\w\])])(?!'[\[(]b?['\"][^,\s])(?P<prefix>{_PREFIX})?{_BODY}", re.I | re.S)

_NEAR = 24
"""How much of the text on each side tells what a string is used for."""
_HARMLESS = re.compile(
    r"(?:\s|\\[nrt]|[,.:=/])*|<[|/]?[a-z_]{1,24}\|?>|\[[A-Z]{3,6}\]|--[a-z][a-z_-]{0,40}=?|-[a-zA-Z]"
)
"""Separators, a tokenizer's special tokens, and the names of options."""
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,60}")
_BEFORE_A_KEY = re.compile(r"(?:[\w\])]\[|\.(?:get|pop|setdefault)\(|getenv\(|KeyError: )$")
_BEFORE_AN_ITEM = re.compile(r"(?:^|[{,])\s*$")
_AFTER_A_VARIABLE = re.compile(r" (?:not )?in (?:os\.)?environ")
_FIELD = re.compile(r"((?<!\{)\{[A-Za-z_][^{}\"']*\})")


def hide_in_source(code: str) -> str:
    """Hide the strings of a line of code, and its comment, where an old password is often kept."""
    return _IN_SOURCE.sub(lambda match: f"# {HIDDEN}" if match["comment"] else _hidden(match), code)


def hide_in_prose(line: str) -> str:
    return _IN_PROSE.sub(_hidden, line)


def _hidden(string: re.Match[str]) -> str:
    prefix = string["prefix"] or ""
    body = string["body"]
    if _HARMLESS.fullmatch(body) or _only_names_something(string):
        return string[0]
    # The fields of an f-string are code, and may be where the line waits.
    parts = _FIELD.split(body) if "f" in prefix.lower() else [body]
    parts[::2] = [text if _HARMLESS.fullmatch(text) else HIDDEN for text in parts[::2]]
    return f"{prefix}{string['quote']}{''.join(parts)}{string['close']}"


def _only_names_something(string: re.Match[str]) -> bool:
    """Whether a string is a key of a dictionary, an environment variable, or the file of a traceback's frame."""
    before = string.string[max(string.start() - _NEAR, 0) : string.start()]
    after = string.string[string.end() : string.end() + _NEAR]
    if before.endswith("File ") and after.startswith(", line "):
        return True
    if not _PLAIN_NAME.fullmatch(string["body"]):
        return False
    begins_an_item = after.startswith(":") and _BEFORE_AN_ITEM.search(before)
    return bool(begins_an_item or _BEFORE_A_KEY.search(before) or _AFTER_A_VARIABLE.match(after))
