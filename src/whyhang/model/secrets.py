"""Keeping tokens and passwords out of evidence and reports."""

import itertools
import re
from collections.abc import Iterable, Mapping

HIDDEN = "<hidden>"

_SECRET_WORD = (
    r"(?:token(?!s|iz|_?(?:type|id|len|count|budget))|secret|passw(?:or)?d|passphrase|credentials?|authorization"
    r"|(?:api|access|private|auth|account|wandb)[-_]?key)"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}|(?:^|[-_])(?:key|auth|pass|pwd|notify(?:.command)?)$", re.I)
_NAMED = rf"{_SECRET_WORD}[\w-]{{0,32}}[\"']?\]?"
_VALUE = r"(?![=<\s]|[\w.]{1,80}[(\[])[^\s\"',;)]+"
"""Not a call or a subscript: `token = queue.get()` is a line that a report must be able to show."""
_PATTERNS = [
    (re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,32}-----|\Z)", re.S), HIDDEN),
    (re.compile(r"(://)[^/\s:@]{0,128}:(?!\d{1,5}/)[^\s\"']{1,512}@"), rf"\1{HIDDEN}@"),
    (re.compile(r"(://)[^/\s@]{1,512}@"), rf"\1{HIDDEN}@"),
    (re.compile(r"(://[^\s?\"']{1,2048}\?)[^\s\"']+"), rf"\1{HIDDEN}"),
    (re.compile(r"(://(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks)/)[^\s\"']+"), rf"\1{HIDDEN}"),
    (re.compile(r"(authorization: \w{1,16} )[\w.~+/=-]{8,}", re.I), rf"\1{HIDDEN}"),
    (re.compile(r"\b(Bearer|Basic) [\w.~+/=-]{8,}"), rf"\1 {HIDDEN}"),
    (re.compile(rf"({_NAMED}\s?[=:]\s?[\"'])(?![<\s])[^\"'\n]+", re.I), rf"\1{HIDDEN}"),
    (re.compile(rf"({_NAMED}\s?[=:]\s?){_VALUE}", re.I), rf"\1{HIDDEN}"),
    (re.compile(r"(\bkey\s?=\s?[\"'])(?=[\w-]{0,128}\d)[\w-]{10,}", re.I), rf"\1{HIDDEN}"),
    (re.compile(rf"(--[\w-]{{0,32}}{_SECRET_WORD}[\w-]{{0,32}} )(?!-)\S+", re.I), rf"\1{HIDDEN}"),
    (re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_)[\w-]{16,}"), HIDDEN),
    (re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"), HIDDEN),
    (re.compile(r"(?<![\w/])[0-9a-f]{40}(?![\w/])"), HIDDEN),
]
_ALLOWED = re.compile(
    r"(?:NCCL|TORCH|PYTORCH|GLOO|CUDA|CUBLAS|CUDNN|OMP|MKL|UCX|FI|TORCHELASTIC|ACCELERATE|PET)_\w+"
    r"|(?:LOCAL_|GROUP_|NODE_)?RANK|(?:LOCAL_)?WORLD_SIZE|MASTER_(?:ADDR|PORT)|NVIDIA_VISIBLE_DEVICES"
    r"|SLURM_(?:JOB_ID|STEP_ID|PROCID|LOCALID|NODEID|NTASKS|NNODES|RESTART_COUNT)|OMPI_COMM_WORLD_(?:RANK|SIZE)"
    r"|PMI_(?:RANK|SIZE)|LD_PRELOAD|TOKENIZERS_PARALLELISM"
)


def scrub(text: str, known: Iterable[str] = ()) -> str:
    """Hide what looks like a credential, and every value in `known` wherever it stands."""
    for value in known:
        text = text.replace(value, HIDDEN)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text


def scrub_arguments(arguments: Iterable[str], known: Iterable[str] = ()) -> tuple[str, ...]:
    arguments = tuple(arguments)
    hidden = [*known, *known_secrets({}, arguments)]
    after_flag = (False, *(_is_secret_flag(argument) for argument in arguments))
    return tuple(
        HIDDEN if secret and not argument.startswith("-") else scrub(argument, hidden)
        for argument, secret in zip(arguments, after_flag, strict=False)
    )


def _is_secret_flag(argument: str) -> bool:
    return argument.startswith("-") and "=" not in argument and bool(_SECRET_NAME.search(argument))


def known_secrets(environment: Mapping[str, str], arguments: Iterable[str] = ()) -> tuple[str, ...]:
    """The values of variables and options that are named like credentials, longest first."""
    arguments = tuple(arguments)
    values = [value for name, value in environment.items() if name != "PWD" and _SECRET_NAME.search(name)]
    values += [value for flag, value in itertools.pairwise(arguments) if _is_secret_flag(flag)]
    values += [value for name, _, value in (a.partition("=") for a in arguments) if _SECRET_NAME.search(name)]
    return tuple(sorted({value for value in values if len(value) >= 6}, key=len, reverse=True))


def allowed_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: scrub(value)
        for name, value in sorted(environment.items())
        if _ALLOWED.fullmatch(name) and not _SECRET_NAME.search(name)
    }
