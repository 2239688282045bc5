"""Masking passwords and access tokens before they are saved, logged or printed."""

import re
from collections.abc import Sequence

from padertrainer._types import UserValue

MASK = '***'
_SECRET_NAME = re.compile(
    r'(^|_)(password|passwd|pwd|passphrase|secret|credentials?|apikey|authorization|authtoken)(_|$)'
    r'|(^|_)auth$|(^|_)(api|access|private|wandb|license)_key$'
    r'|(^|_)(hf|hub|huggingface|api|auth|access|bearer|session|refresh|github|gitlab)_token$'
)
#: Most names like these are harmless, such as 'eos_token' or 'feature_key', so the value decides.
_DOUBTFUL_NAME = re.compile('(token|key|sig|signature)$')
_RANDOM = re.compile(r'(?=[^\W_]*\d)(?=[^\W_]*[A-Z])(?=[^\W_]*[a-z])[^\W_]{16}|[0-9a-f]{20}')
#: Under the bare name 'token', only a kind of token or a special one is harmless.
_OF_A_TOKENIZER = re.compile(
    r'(char|word|subword|phon|phn|grapheme|letter|byte|bpe|unigram|spm|sentencepiece)[a-z]*_?\d*k?'
    r'|<.{1,20}>|\[.{1,20}]',
    re.IGNORECASE,
)
_TOKEN = re.compile(
    r'(?<![A-Za-z0-9])(?:(?:hf|gh[pousr])_[A-Za-z0-9]{16,}|(?:github_pat|wandb_v1)_\w{16,}'
    r'|(?:sk|glpat|xox[abp])-[\w-]{20,}|AKIA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})'
)
_IN_A_URL = re.compile(r'(://[^/:@\s]{0,200}:)[^/\s]{1,500}(?=@)')
_AS_A_LOGIN = re.compile(r'(https?://)[\w-]{16,500}(?=@)|(Bearer )[\w.~+/=-]{8,}')
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,100})(=["']?|["']: ?["'])(?=([^\s&"']+))""")


def is_secret(name: object, value: object) -> bool:
    if not (isinstance(value, str) and value):
        return False
    last = re.sub('(?<=[a-z])(?=[A-Z])', '_', str(name).rpartition('.')[2])
    words = re.sub('[^a-z0-9]+', '_', last.lower()).strip('_')
    if words == 'token':
        return not _OF_A_TOKENIZER.fullmatch(value)
    return bool(
        _SECRET_NAME.search(words) or (_DOUBTFUL_NAME.search(words) and _RANDOM.search(value))
    )


def masked_text(text: str) -> str:
    text = _IN_A_URL.sub(rf'\1{MASK}', _TOKEN.sub(MASK, text))
    text = _AS_A_LOGIN.sub(rf'\1\2{MASK}', text)
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret(found[1], found[3]):
            text = text[: found.start(3)] + MASK + text[found.end(3) :]
    return text


def printable(text: str) -> str:
    """Return `text` without its secrets, and with escapes for its control characters."""
    return ''.join(c if c.isprintable() else repr(c)[1:-1] for c in masked_text(text))


def masked(value: UserValue, name: object = '') -> UserValue:
    """Return nested dicts, lists and tuples without their secrets."""
    if type(value) is dict:
        return {key: masked(item, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(masked(item, name) for item in value)
    if not isinstance(value, str):
        return value
    return MASK if is_secret(name, value) else masked_text(value)


def masked_command(arguments: Sequence[str]) -> list[str]:
    result = []
    for before, argument in zip(['', *arguments], arguments, strict=False):
        name, _, value = argument.partition('=')
        if before.startswith('-') and '=' not in before and not argument.startswith('--'):
            argument = masked(argument, before)
        result.append(f'{name}={MASK}' if is_secret(name, value) else masked_text(argument))
    return result


def without_masks(value: UserValue) -> UserValue:
    """Return a stored config with None for each secret, as a mask is no valid token."""
    if type(value) is dict:
        return {key: without_masks(item) for key, item in value.items()}
    return None if isinstance(value, str) and value == MASK else value
