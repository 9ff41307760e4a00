"""Caption tokens as the COCO scorer gets them from Stanford's Penn Treebank tokenizer, without Java."""

import re
from functools import lru_cache

_ABBREVIATIONS = """
    mr mrs ms dr drs prof profs sen sens rep reps lt col gen gov govs adm rev maj sgt cpl pvt capt st ste ave pres
    lieut hon brig cmdr comdr pfc spc supt det mt ft adj adv asst assoc ens insp mlle mme msgr sfc messrs vs cf dept
    jr sr bros blvd rd esq ph.d etc al seq bldg sq ct tel est ext inc co cos corp pty ltd plc rt bhd assn univ intl sys
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc wyo
"""
# Ordinary words too, so abbreviations only with a capital.
_CAPITALISED_ABBREVIATIONS = "Ark Del Ill La Mass Miss Ore Pa Tex Wash"
# Each splits after its third letter.
_TWO_WORDS = ("cannot", "gonna", "wanna", "gotta", "gimme", "lemme")
# Abbreviations only before a number.
_NUMBERED = r"(?i:ca|figs?|prop|nos?|art|pp|op)\."
_SENTENCE_STARTERS = """
    A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Mr. Ms. Now
    Once One Other Our She Since So Some Such That The Their Then There These They This We What When While Yet You
"""

_LETTER = r"(?:[^\W\d_¼-¾²³¹]|[\u0300-\u036f])"
_ALNUM = rf"(?:{_LETTER}|\d)"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_PART = rf"(?:[dDoOlL]'{_ALNUM})?{_ALNUM}+"
_CLITIC = r"'(?i:[smd]|re|ve|ll)"

# As in a lexer, the longest match wins. Text after a rule's `token` group counts for that length, but is not consumed.
_RULES = [
    re.compile(rule)
    for rule in (
        r"(?P<token>[A-Za-z]*[A-MO-Za-mo-z])(?i:n't)",
        rf"(?P<token>{_WORD}){_CLITIC}",
        r"(?i:n't)",
        rf"{_CLITIC}(?![A-Za-z])",
        r"(?i:(?P<token>'t)(?:is|was))",
        rf"(?i:(?={'|'.join(_TWO_WORDS)})(?P<token>...)(?:not|..))",
        _WORD,
        rf"{_PART}(?:[-_]{_PART})*",
        rf"{_ALNUM}[A-Za-z0-9.,]*(?:-[A-Za-z0-9]+)+",
        r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}(?:/[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}){1,2}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        r"[A-Za-z](?:\.[A-Za-z])*\.",
        rf"(?i:{'|'.join(map(re.escape, sorted(_ABBREVIATIONS.split(), key=len, reverse=True)))})\.",
        rf"(?=[A-Z])(?i:{'|'.join(_CAPITALISED_ABBREVIATIONS.split())})\.",
        rf"(?P<token>{_NUMBERED})\d",
        r"www\.(?:[\w-]+\.)+[A-Za-z]{2,4}",
        r"[A-Z]+(?:[+&][A-Z]+)+|[A-Z]*\$|[cC]\+\+|[cCfF]#",
        rf"(?i:'n'|'n\b|'em|'till?|'cause|'[2-9]0s|'\d\d$|[ldj]'|y'(?={_LETTER}))",
        rf"[A-HJ-XZn]'{_LETTER}{{2,}}",
        rf"{_LETTER}+[aeiouyAEIOUY]'[aeiouA-Z]{_LETTER}*",
        rf"#{_LETTER}+|@[A-Za-z_][A-Za-z_0-9]*",
        r"""https?://[^"<>|()]*[^"<>|.!?(){},-]""",
        r"""[A-Za-z0-9][^"<>|()]*@(?:[^"<>|().]+\.)*[^"<>|().]+""",
        r"</?[A-Za-z][\w:.-]*>",
        r"[:;=]-?[()DPp](?![A-Za-z])",
        r"\.{3,}|-+|[?!]+|\*+|_+|#+|@+|<<|>>|''|.",
    )
]
_SYMBOLS = {
    **dict.fromkeys("‘’", "'"),
    **dict.fromkeys("“”«»–—…", ' " '),
    "£": " # ",
    "€": " $ ",
    "¢": " cents ",
    "¼": " 1/4 ",
    "½": " 1/2 ",
    "¾": " 3/4 ",
    "\xad": "",
}
_PLAIN_SYMBOLS = str.maketrans(_SYMBOLS)
# The scorer means to drop brackets, but looks for their names in upper case after lowering them. So they stay.
_BRACKETS = str.maketrans({"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"})
_DROPPED = re.compile(r"""[.]+|-{1,4}|''|[?!,:;'"`]|[\U00010000-\U0010ffff\ufe0f\u200b-\u200f]""")
_ABBREVIATION_AND_NUMBER = re.compile(rf"{_NUMBERED} \d.*")
_LETTER_AND_NEW_SENTENCE = re.compile(rf"[A-Za-z]\. (?:{'|'.join(map(re.escape, _SENTENCE_STARTERS.split()))})")


@lru_cache(maxsize=65536)
def _split(chunk: str) -> tuple[str, ...]:
    """Tokenize a run of characters without spaces."""
    if chunk.isascii() and chunk.isalpha() and chunk.lower() not in _TWO_WORDS:
        return (chunk.lower(),)
    tokens, start = [], 0
    while start < len(chunk):
        match = max(filter(None, (rule.match(chunk, start) for rule in _RULES)), key=re.Match.end)
        token = match[match.lastgroup or 0]
        start += len(token)
        if not _DROPPED.fullmatch(token):
            tokens.append(token.lower().translate(_BRACKETS))
    return tuple(tokens)


def tokenize_caption(caption: str) -> list[str]:
    """Split a caption into the lower-case tokens that CIDEr counts, without punctuation.

    >>> tokenize_caption("The man's T-shirt isn't red.")
    ['the', 'man', "'s", 't-shirt', 'is', "n't", 'red']
    """
    if not caption.isascii():
        caption = caption.translate(_PLAIN_SYMBOLS)
    chunks = caption.replace("&amp;", "&").replace("&quot;", '"').split()
    tokens: list[str] = []
    for chunk, following in zip(chunks, [*chunks[1:], ""], strict=False):
        # Whether a full stop belongs to its word can depend on the next word.
        pair = f"{chunk} {following}" if chunk[-1] == "." else ""
        if pair and _ABBREVIATION_AND_NUMBER.fullmatch(pair):
            tokens.append(chunk.lower())
        elif pair and _LETTER_AND_NEW_SENTENCE.fullmatch(pair):
            tokens.append(chunk[0].lower())
        else:
            tokens += _split(chunk)
    return tokens
