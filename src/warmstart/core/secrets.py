"""Recognises tokens, passwords and signatures, by their names and by their form, and takes them out of plain values.

A secret with neither a telling name nor a known form is stored like any other text, and a state is saved as it is.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from warmstart.core.tree import unused_name

HIDDEN = "<secret>"
_REMEMBERED = 4096  # names and texts, since each save of a run brings the same ones

# These are matched against a name's words, in lower case and with spaces between them.
_OWNERS = (
    "api|access|auth|oauth|bearer|refresh|secret|private|security|sas|license|encryption|signing|subscription|account|"
    "hf|hub|huggingface|github|gh|gitlab|wandb|comet|neptune|mlflow|openai|anthropic|slack|aws|azure|ssh"
)
_SECRET_NAME = re.compile(
    rf"(secrets?|passwords?|passwd|passphrase|credentials?|authorization)\b|\b({_OWNERS}) ?(key|token)s?\b"
    r"|\b(auth|creds|cookies?|pwd|pw|pat|jwt)$|(^|\b(db|user|admin|proxy|smtp|mail|ftp|redis|mysql|postgres) )pass$"
)
_SAYS_SOMETHING_ABOUT_ONE = re.compile(
    r"^(num|max|min) |\b(file|path|dir|name|env|type|length|len|size|dim|ttl|prob|weight)$"
)
_TOKEN_NAME = re.compile(r"token( \d+)?$")
_OF_A_VOCABULARY = re.compile(
    r"\b(pad|padding|[bes]os|eo[dt]|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special|image|video|audio|"
    r"prefix|middle|suffix|placeholder|initializer|instance|delimiter|extra|sentinel|per) ?token"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")

_SWITCH = re.compile(r"|true|false|none|null", re.IGNORECASE)
_VOCABULARY_ENTRY = re.compile(r"\s*(<.*>|\[.*\]|\{\w*\}|-?\d{1,6}|\W*)\s*")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{16})[\w+/=-]{20,}")

# The group `before` stays, and the rest of a match goes.
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"(?s)(?P<before>)-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END [A-Z ]*-----|\Z)",
        # A URL's user may be the token. A path keeps only one of the two slashes.
        r"(?P<before>\w://?)[^\s/:@]*(@[\w.-]+)?:(?!\d+[/?#])([^\s/]*|[^\s@]{0,256})(?=@)",
        r"(?P<before>https?://?)[^\s/?#]+(?=@)",
        r"(?P<before>\w\w:\\{1,2})[^\s\\]+(?=@)",  # a URL that has been through a path of Windows
        r"(?P<before>(?<![^\s='\"]))[\w.-]+:[^\s/@]+(?=@(tcp\(|[\w-]+\.[\w.-]+))",
        # All of a signed query goes, because its dates change with the signature.
        r"(?i)(?P<before>\?|^(?=[\w-]+=[^\s&]*&))([^\s?#'\"]*&)?([\w-]*signature|sig|hmac)=[^\s#'\"]*",
        r"(?P<before>hooks\.slack\.com/\w+/|discord(app)?\.com/api/webhooks/|api\.telegram\.org/bot)[\w/:-]+",
        r"(?P<before>\b(Bearer|[Bb]earer(?= +\S*\d)) +)[\w.~+/=-]+",
        r"(?P<before>(?<!\S)(-u|--user)[ =])[\w.@-]+:\S+",
        r"(?P<before>(?<![A-Za-z\d]))("
        r"(hf|api_org|gh[pousr]|gsk|r8|npm|[sr]k_live)_[A-Za-z\d]{20,}|(AKIA|ASIA)[A-Z\d]{16}|dapi[a-f\d]{32}"
        r"|(sk|xai|nvapi)-(?=[\w-]{0,200}[A-Za-z\d]{16})[\w-]{20,}|eyJ[\w-]{8,512}\.[\w-]{8,}\.[\w-]*"
        r"|(github_pat_|wandb_v1_|glpat-|xox[abeprs]-|pypi-AgE|AIza|ya29\.)[\w.-]{16,})",
    )
]
_NAME_IN_TEXT = re.compile(
    r"(?<![\w.-])(?P<flag>--?[\w.-]+)(=|[ \t]+(?!--))"
    r"|(?<=oc\.env:)(?P<variable>\w+), *"
    r"|(?<![\w./@-])(?P<name>[\w.-]+)['\"]?[ \t]*(=|:(?!/))[ \t]*(?![\w.-]+=[^=\s]|--)"
    r"|(?<![\w./@-])(?P<joined>[\w.-]+)="
)
_QUOTED = r"'[^']*'|\"(\\.|[^\"\\])*\""
_VALUES = {
    "flag": re.compile(rf"{_QUOTED}|\S+"),
    "variable": re.compile(rf"{_QUOTED}|[^}}]+"),
    "name": re.compile(rf"{_QUOTED}|\{{[^}}]*\}}|((?i:bearer|basic|token) +)?((?![&;,][\w.-]+=)\S)+"),
}
_FLAG = re.compile(r"--?[\w.-]+")


@functools.lru_cache(_REMEMBERED)
def _words(name: str) -> str:
    return " ".join(_WORD.findall(name.replace(HIDDEN, ""))).lower()


@functools.lru_cache(_REMEMBERED)
def _names_a_secret(words: str) -> bool:
    return bool(_SECRET_NAME.search(words)) and not _SAYS_SOMETHING_ABOUT_ONE.search(words)


def is_secret(name: object, value: Any) -> bool:
    """Tell whether a value is a secret under this name. Most tokens and keys of a model are none."""
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    if value is None or isinstance(value, bool) or (isinstance(text, str) and _SWITCH.fullmatch(text)):
        return False
    if _names_a_secret(words := _words(name.decode("latin-1") if isinstance(name, bytes) else str(name))):
        return True
    if isinstance(value, (list, tuple)):
        return any(is_secret(name, item) for item in value)
    if not isinstance(text, str):
        return False
    if _TOKEN_NAME.search(words) and not _OF_A_VOCABULARY.search(words):
        return not _VOCABULARY_ENTRY.fullmatch(text)
    return words.endswith(("key", "keys", "token", "tokens")) and bool(_RANDOM.fullmatch(text))


def hidden(value: Any) -> Any:
    """Give dicts, lists and plain values with HIDDEN in the place of each secret. A second pass changes nothing."""
    if isinstance(value, str):
        return _hidden_in_text(value)
    if isinstance(value, bytes):
        return _hidden_in_text(value.decode("latin-1")).encode("latin-1")
    if isinstance(value, list):
        return [HIDDEN if _follows_its_name(value, at) else _hidden_argument(item) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    entries: dict[Any, Any] = {}
    for key, item in value.items():
        name = value.get("name", key) if key == "value" else key  # as Kubernetes lists its variables
        entries[unused_name(hidden(key), entries)] = HIDDEN if is_secret(name, item) else hidden(item)
    return entries


def _follows_its_name(items: list[Any], at: int) -> bool:
    """Tell whether an item is a secret after its flag, or the second of a pair such as a header."""
    name, item = items[at - 1] if at else None, items[at]
    name = name.decode("latin-1") if isinstance(name, bytes) else name
    if not isinstance(name, str) or (isinstance(item, str) and item.startswith("--")):
        return False
    is_pair = len(items) == 2 and re.fullmatch(r"[\w-]+", name) and _names_a_secret(_words(name))
    return bool(is_pair or _FLAG.fullmatch(name)) and is_secret(name, item)


def _hidden_argument(item: Any) -> Any:
    """In a list of arguments, a value goes to the end of its item, though it has spaces."""
    if isinstance(item, str) and " -" not in item:
        flag, _, text = item.partition("=")
        if _FLAG.fullmatch(flag) and is_secret(flag, text):
            return f"{flag}={HIDDEN}"
    return hidden(item)


def hidden_by_form(text: str) -> str:
    for form in _FORMS:
        text = form.sub(rf"\g<before>{HIDDEN}", text)
    return text


@functools.lru_cache(_REMEMBERED)
def _hidden_in_text(text: str) -> str:
    text = hidden_by_form(text)
    parts, done = [], 0
    for found in _NAME_IN_TEXT.finditer(text):
        kind = next(kind for kind, name in found.groupdict().items() if name)
        if found.start() < done or not is_secret(found[kind], "a1" * 10):  # whatever the value, to spare its search
            continue
        value = _VALUES.get(kind, _VALUES["name"]).match(text, found.end())
        if value and value[0].rstrip(",;)]}'\"") != HIDDEN and is_secret(found[kind], value[0].strip("'\"")):
            parts += [text[done : value.start()], HIDDEN]
            done = value.end()
    return "".join([*parts, text[done:]])
