"""Tokens that their own form gives away, with no name beside them.

Most prefixes are those in the rules of gitleaks 8.30 (github.com/gitleaks/gitleaks; MIT licence, copyright 2019 Zachary
Rice). Lengths are left open, since a line may have been cut and providers change them.
"""

import re
from collections.abc import Iterator

from hangdoctor.redact.shapes import looks_random
from hangdoctor.redact.spans import Span

_FROM_GITLEAKS = r"""
    hf_ api_org_ sk- pplx- AIza gh[pousr]_ github_pat_ gl(?:pat|cbt|dt|ffct|ft|imt|agent|oas|ptt|rt|soat)- GR1348941
    xox[abeoprs][-.] xapp- ABSK bedrock-api-key- LTAI AKCp cmVmd AGE-SECRET-KEY- ops_ p8e- CLOJARS_ dapi do[opr]_v1_
    dp\.pt\. dt0c01\. EZ[AT]K EAA[ACM] fo1_ fm[12][ar]?_ glc_ glsa_ HRKU- ico- lin_api_ ntn_ npm_ sha256~ PMAK- pnu_
    pul- pscale_(?:tkn|oauth|pw)_ pypi- rdme_ rubygems_ tk-us- SG\. xkeysib- sntry[su]_ shp(?:at|ca|pa|ss)_ sgp_
    sq0atp- [sr]k_(?:test|live|prod)_ hv[bs]\.
"""
# Services that machine learning uses, and that gitleaks has no rule for.
_OTHERS = r"""
    wandb_v1_ nvapi- gsk_ xai- r8_ tgp_v1_ fw_ csk- rpa_ pcsk_ lsv2_(?:pt|sk)_ tvly- KGAT_ dckr_(?:pat|oat)_
    ya29\. GOCSPX- tskey- whsec_ sbp_ esecret_
"""
_PREFIX = "|".join((_FROM_GITLEAKS + _OTHERS).split())
_WORD = re.compile(r"[A-Za-z0-9][\w+/~.=-]{9,}", re.A)
_TOKEN = re.compile(
    rf"(?<![A-Za-z0-9])(?:(?:{_PREFIX})(?P<body>[\w+=-]{{6,}}(?:\.[\w=-]{{8,}})*)"
    r"|(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}|eyJ[\w+/=-]{16,}(?:\.[\w-]*){0,4}|[\w~.]{3}\dQ~[\w~.-]{31,34}"
    r"|LS0tLS1CRUdJTi[\w+/=]+)"
)
_FORTY_HEX = re.compile(r"(?<![\w/.@+-])(?:local-)?[0-9a-f]{40}(?![\w/-])")
_ABOUT_A_COMMIT = re.compile(
    r"(?i)commit|\bgit|(?<![a-z])(?:sha\d*|sha1sum|rev|refs?|head|tag|tree|main|master)(?![a-z])|revision|hash"
    r"|version|branch|checkout|merge|build|snapshot|digest|etag|checksum|fingerprint|group"
)
# A folder or script that is called `main` or `build` says nothing of a commit.
_FILE = re.compile(r"(?<![^\s\0])(?:[~.]{0,2}/[^\s\0]*|[^\s\0]*(?:\.py|\.sh|/python[\d.]*)(?![^\s\0]))")
_GENERATED = re.compile(r"(?<![\w/.+$@-])[A-Za-z0-9][\w+/-]{19,}={0,2}(?![\w/+(-]|\.\w)")
_AN_ID = re.compile(
    r"(?i:[^a-z]id|uid|hash|sha\d*|md5|digest|etag|checksum|fingerprint|nonce|run|ssh-\w+)\W{1,6}$|Id\W+$"
)
# Paths, hashes, and the ids of requests.
_NO_KEY = re.compile(
    r"(?:^|/)[a-z_-]{4,}/|^(?:0x)?[0-9a-fA-F]+$|^(?:req|resp|msg|call|run|file|(?:chat)?cmpl|sha\d+)[-_]"
)
_LEAST_BODY = 16


def _is_token(match: re.Match[str], is_at_end: bool) -> bool:
    """Return whether a match is a token, unlike hf_hub_download_with_retries or sk-learn-compatible-estimator."""
    if (body := match["body"]) is None:
        return True
    if len(body) < _LEAST_BODY:
        return is_at_end and looks_random(body) and not body.islower()
    return looks_random(body) or bool(re.search(r"[A-Za-z0-9]{30}", body))


def _is_commit(text: str, match: re.Match[str], line_before: str) -> bool:
    """Return whether forty hex digits are a commit's hash. A W&B key has the same form."""
    before, after = text[max(0, match.start() - 100) : match.start()], text[match.end() : match.end() + 40]
    if match[0].startswith("local-") or re.search(r"(?i)(?:wandb|w&b)\W{0,4}(?:\w+\W{1,4})?$", before):
        return bool(_ABOUT_A_COMMIT.search(before[-16:]))
    # pip, `git log --oneline` and sha1sum print hashes in these places.
    is_placed = re.search(r"(?:\bat| @|\w:? \(|[A-Za-z]:)\s?$", before) or (not before and after.strip())
    around = f"{before} {after}" if before.strip() else line_before
    return bool(is_placed or _ABOUT_A_COMMIT.search(_FILE.sub(" ", around[-400:])))


def _is_generated(word: str) -> bool:
    """Return whether a word may be a key with no prefix. Hashes and ids have letters of one case."""
    is_mixed = not word.islower() and not word.isupper() and any(map(str.isdigit, word))
    is_camel_case = len(word) < 32 and re.search("[A-Z][a-z]{8}", word)
    if not is_mixed or is_camel_case or _NO_KEY.search(word):
        return False
    runs = [run for run in re.findall(r"[A-Za-z0-9]{12,}", word) if not run.islower() and not run.isupper()]
    return any(map(looks_random, runs)) and looks_random(re.sub(r"[\W_]", "", word))


def tokens(text: str, line_before: str = "") -> Iterator[Span]:
    for word in _WORD.finditer(text):
        start, end = word.span()
        for match in _TOKEN.finditer(text, start, end):
            if _is_token(match, match.end() == len(text)):
                yield Span(*match.span(), "tokens")
        if end - start >= 20:
            for match in _FORTY_HEX.finditer(text, start, end):
                if not _is_commit(text, match, line_before):
                    yield Span(*match.span(), "forty hex digits")
            for match in _GENERATED.finditer(text, start, end):
                before = text[max(0, match.start() - 24) : match.start()]
                if _is_generated(match[0]) and not _AN_ID.search(" " + before):
                    yield Span(*match.span(), "random strings")
