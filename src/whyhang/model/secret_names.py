"""Which names are those of credentials. `hub_token` is one, and `pad_token` is not."""

import functools
import re

_MAX_NAME = 200
"""The longest name. Only the end of a longer run of letters is read."""
_STEMS = ("token", "secret", "pass", "pw", "cred", "auth", "key", "login", "cookie", "bearer")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_IN_ANY_WORD = re.compile(
    r"secret(?!ar)|passw(?:or)?d|passphrase|passcode|credential|authori[sz]ation"
    r"|(?:api|access|private|auth|account|wandb)key|(?:db|ssh)pass"
)
_WHOLE_WORDS = frozenset({"pwd", "pw", "creds", "bearer", "cookie", "cookies"})
_OF_ACCESS = frozenset({"api", "access", "auth", "private", "account", "wandb", "hf", "hub"})
"""Words after which a key or a token is a credential in the plural too, and whatever follows."""
_KINDS_OF_TOKEN = re.compile(
    r"pad|padding|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|next|prev|first|last|per|each|max|min|num"
    r"|image|video|audio|vision|class|prompt|input|output|target|blank|sentinel|placeholder|draft|sampled|predicted"
)
_PARTS_OF_A_TOKEN = re.compile(
    r"ids?|idx|index|indices|types?|len|lens|lengths?|counts?|budget|limit|emb|embeds?|embeddings?|masks?|logits|probs?"
    r"|logprobs?|loss|losses|level|pos|positions?|weights?|acc|accuracy|classification|dispatcher|drop|dropout|dim"
)
_KINDS_OF_KEY = re.compile(
    r"cache|sort|dict|state|store|group|metric|monitor|loss|label|text|image|input|output|target|feature|data|batch"
    r"|sample|param|config|prompt|column|index|primary|foreign|query|past|attn|rng|prng|lock|ready|done|barrier"
)
_KINDS_OF_PASS = re.compile(r"forward|backward|fwd|bwd|first|second|last|single|one|two|multi|per|low|high|band|eval")


def may_name_a_credential(text: str) -> bool:
    """Whether text has the stem of a credential's name. This test is quick, and most text fails it."""
    lowered = text.lower()
    return any(stem in lowered for stem in _STEMS)


def is_credential(name: str) -> bool:
    """Whether a name in code or in a message, in snake case, in camel case or with hyphens, is a credential's."""
    return _is_credential(name[-_MAX_NAME:])


def is_credential_setting(name: str) -> bool:
    """Whether an option or an environment variable holds a credential, as a bare `key` and a notifier's URL do."""
    if name in ("PWD", "OLDPWD"):
        return False
    return is_credential(name) or bool(re.search(r"^-*(?:key|pass)$|(?:^|[-_])notify(?:.command)?$", name, re.I))


@functools.lru_cache(maxsize=4096)
def _is_credential(name: str) -> bool:
    words = ["", *(word.lower() for word in _WORD.findall(name)), ""]
    return any(map(_is_credential_word, words, words[1:], words[2:]))


def _is_credential_word(before: str, word: str, after: str) -> bool:
    if word in _WHOLE_WORDS or _IN_ANY_WORD.search(word):
        return True
    if word in ("key", "keys", "token", "tokens") and before in _OF_ACCESS:
        return True
    if word.endswith("token"):
        return not _KINDS_OF_TOKEN.fullmatch(before) and not _PARTS_OF_A_TOKEN.fullmatch(after)
    if word == "key":
        return bool(before) and not after and not _KINDS_OF_KEY.fullmatch(before)
    if word == "pass":
        return bool(before) and not after and not _KINDS_OF_PASS.fullmatch(before)
    return word in ("auth", "oauth") and after in ("", "header", "headers", "string", "str", "code")
