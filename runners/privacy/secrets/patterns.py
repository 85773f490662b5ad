"""Finds secrets by how they are written: in a URL, after a telling name, or in a provider's format."""

import re
from collections.abc import Iterator

from runners.privacy.harmless import is_harmless, is_number, is_own_text

BLANK = "[redacted]"
Span = tuple[int, int]

_SECRET_VARIABLE = re.compile(
    r"TOKEN(?!IZER|S(_|$))|SECRET|PASSW|CREDENTIAL|AUTH(?!OR(_|$))|(^|_)((API_?)?KEY|PAT|PASS|JWT|DSN)(_|$)",
    re.I,
)
# Of a flag or an option. The word comes last, unlike in `max_tokens` or `token_dispatcher`.
_SECRET_WORDS = (
    r"(?<!eos.)(?<!bos.)(?<!pad.)(?<!unk.)(?<!per.)token|secret|passw(?:or)?d|passphrase|credentials?"
    r"|(?:api|access|secret|private|license|account|wandb|hf|hub|auth)[-_]?keys?|authorization|cookie"
)
# Each of those words has one of these, which are far quicker to look for.
_STEMS = ("token", "secret", "pass", "credential", "key", "authorization", "cookie")
_SECRET_OPTION = re.compile(rf"(.*(?:{_SECRET_WORDS})|(.*[-_.])?(key|pat|pass|pwd?|auth|jwt|dsn))", re.I)
_LABEL = re.compile(rf"\$\{{[\w.:]+\}}|{re.escape(BLANK)}")
_VALUE = r"""(?:"(?P<a>[^"\n]+)"|'(?P<b>[^'\n]+)'|(?P<c>(?:\$\{[\w.:]+\}|\[redacted\]|[^\s"',;)\]}])+))"""
_AFTER_NAME = re.compile(
    rf"""(?:{_SECRET_WORDS})["']?[ \t]*[=:][ \t]*(?:(?:Bearer|Basic|token) )?{_VALUE}""", re.I
)
_AFTER_FLAG = re.compile(rf"""--[\w.-]{{0,60}}?(?:{_SECRET_WORDS})(?:["'],)?[ \t]+(?!-){_VALUE}""", re.I)
_URL = re.compile(r"""://(?:(?P<user>[^\s/"'<>]+)@)?[^\s"'<>?#]*(?:\?(?P<query>[^\s"'<>#]+))?""")
_QUERY_VALUE = re.compile(r"(?:^|&)(?:[\w.\[\]-]+=)?([^&]*)")
_FORMATS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name))


def is_secret_option(name: str) -> bool:
    return bool(_SECRET_OPTION.fullmatch(name))


def is_label(text: str) -> bool:
    """Whether it is made only of what stands in for secrets, and of the colon in `user:password`."""
    return not _LABEL.sub("", text).strip(":")


def secret_spans(text: str) -> Iterator[Span]:
    yield from url_spans(text)
    lowered = text.lower()
    patterns = (_AFTER_NAME, _AFTER_FLAG) if any(stem in lowered for stem in _STEMS) else ()
    for match in (match for pattern in patterns for match in pattern.finditer(text)):
        assert match.lastgroup
        value = match[match.lastgroup]
        is_token_id = is_number(value) and "token" in match[0].lower()
        if not (is_own_text(value) or is_token_id or is_label(value)):
            yield match.span(match.lastgroup)
    yield from (match.span() for match in _FORMATS.finditer(text))


def url_spans(text: str) -> Iterator[Span]:
    """The password of each URL, or its user if that stands alone, as a token does; and its query's values."""
    for url in _URL.finditer(text):
        if url["user"] and url["user"] != "git":
            start = url.start("user")
            for part in re.finditer(rf"(?:{_LABEL.pattern}|[^:])+", url["user"]):
                is_password = part.start() > 0 or part.end() == len(url["user"])
                if (is_password or not is_harmless(part[0])) and not is_label(part[0]):
                    yield start + part.start(), start + part.end()
        for pair in _QUERY_VALUE.finditer(url["query"] or ""):
            if not (is_harmless(pair[1]) or is_label(pair[1])):
                yield url.start("query") + pair.start(1), url.start("query") + pair.end(1)


def blank(text: str, spans: list[Span]) -> str:
    """Replaces each span with `BLANK`. Spans that overlap become one."""
    parts = []
    end = 0
    for number, (start, stop) in enumerate(sorted(spans)):
        if start > end or number == 0:
            parts += [text[end:start], BLANK]
        end = max(end, stop)
    return "".join([*parts, text[end:]])
