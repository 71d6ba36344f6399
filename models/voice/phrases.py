"""Cuts text into phrases as it arrives. Where the cuts fall does not depend on how it arrives."""

from __future__ import annotations

import re
import string
import unicodedata

from hopline.text import END_OF_TEXT

MOST_PHRASE_CHARACTERS = 240
_LAST_SPACE = 200  # from here on, a phrase without punctuation ends with its next word
_MOST_WORD_CHARACTERS = 100  # espeak-ng drops the end of a much longer word
_LONGEST_ABBREVIATION = 4  # letters, of those that are not listed below

CLOSERS = "\"'”’»«“)]}*_」』）"
SENTENCE_MARKS = (
    dict.fromkeys(".…。।۔։", ".") | dict.fromkeys("!！", "!") | dict.fromkeys("?？؟", "?")
)
CLAUSE_MARKS = dict.fromkeys(",，、،", ",") | dict.fromkeys(";；؛", ";") | dict.fromkeys(":：", ":")
"""Each with the mark that a voice knows it by."""
UNSPACED_MARKS = "。！？，、；："  # no space follows these
_LINE_BREAKS = dict.fromkeys("\n\r\v\x85\u2028", 1) | dict.fromkeys("\f\u2029", 2)
_CODE_NUMBERS = "0123456789;?"
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and in Indic scripts
# These come before a name, so the capital that follows them starts no sentence.
_BEFORE_NAMES = re.compile(
    r"Capt|Col|Dra?|Dott|Fr|Gen|Gov|Hr|Ing|Lt|Messrs|Mlle|Mme|Mrs?|Ms|Mt|Prof|Rev|Sen|Sgt|Sig|"
    r"Sra?|Srta|Ste?|bzw|ca|cf|e\.g|i\.e|vs|z|z\.B|д|им|ул"
)
_LONG_ABBREVIATIONS = ("approx", "assoc", "suppl")
# What a line may start with, before a space.
_ITEM_MARK = re.compile(r"[-*+•◦▪‣]|(?P<number>\d{1,3})[.)]")
_ONE_LINE_MARK = re.compile(r"#{1,6}|\|")  # of a heading or a table's row, which are never wrapped
_LONGEST_MARK = 6
# In these languages a full stop makes a number an ordinal, as in "3. Mai".
_WITH_ORDINAL_STOPS = re.compile(r"(cs|da|de|et|fi|hr|hu|is|lb|lv|nb|no|pl|sk|sl|sr|tr)\b")


def _ends_sentence(phrase: str, following: str, language: str) -> bool:
    """For a phrase that ends in a full stop. Without the `following` character, only if surely."""
    word = re.sub(r"^\W+", "", phrase.rpartition(" ")[2][:-1])
    if word.isdecimal():
        is_ordinal = len(word) <= 2 and _WITH_ORDINAL_STOPS.match(language)
        return not is_ordinal and " " in phrase  # one that stands alone numbers an item of a list
    is_initial = re.fullmatch(r"(\w\.)*\w", word) and word.isupper() and word != "I"
    if is_initial or _BEFORE_NAMES.fullmatch(word):
        return False
    last_part = word.rpartition(".")[2]
    is_short = last_part.isalpha() and len(last_part) <= _LONGEST_ABBREVIATION
    if is_short or word.lower() in _LONG_ABBREVIATIONS:
        if following.isdecimal():  # "No. 5" and "p. 12" go on
            return word.islower() and word not in ("p", "pp", *_LONG_ABBREVIATIONS)
        return bool(following) and not following.islower()  # and so does "etc. and"
    return True


class PhraseCutter:
    """A phrase is a sentence, or a part of a long one. Its words have one space between them.

    An empty line ends a phrase too. A single line break does not, since text is often wrapped.
    But an item of a list, a heading and a table's row each start a phrase.
    """

    def __init__(self, language: str, comma_after: int) -> None:
        """A comma or its like ends a phrase that has `comma_after` characters."""
        self._language, self._comma_after = language, comma_after
        self._phrase = self._previous = ""
        self._has_gap, self._line_breaks = False, 0  # since the last character of the phrase
        self._is_in_code = False
        self._first_word: str | None = ""  # of this line, until a gap has followed it
        self._is_in_list = self._is_one_line = False
        self._whole: list[str] = []

    def add(self, text: str) -> list[str]:
        """The phrases that are whole with this. `END_OF_TEXT` ends one, and is passed on."""
        for character in text:
            category = unicodedata.category(character)
            if self._is_colour_code(character):
                pass
            elif character == END_OF_TEXT:
                self._cut()
                self._whole.append(END_OF_TEXT)
                self._first_word, self._is_one_line, self._is_in_list = "", False, False
            elif character.isspace() or category == "Cc":
                self._add_gap(character)
            elif category not in ("Cf", "Co", "Cs") or character in _JOINERS:
                self._add_visible(character)
            self._previous = character
        whole, self._whole = self._whole, []
        return whole

    def _is_colour_code(self, character: str) -> bool:
        """What a program prints may hold a terminal's codes: ESC, [, numbers and a letter."""
        is_inside = self._is_in_code and character in _CODE_NUMBERS
        is_last = self._is_in_code and character in string.ascii_letters
        self._is_in_code = is_inside or self._previous + character == "\x1b["
        return self._is_in_code or is_last or character == "\x1b"

    def _add_gap(self, character: str) -> None:
        if self._first_word:
            self._start_line(self._first_word)
            self._first_word = None
        if self._previous + character != "\r\n":
            self._line_breaks += _LINE_BREAKS.get(character, 0)
        ends_block = self._line_breaks > (0 if self._is_one_line else 1)
        if ends_block or (not self._has_gap and self._is_whole(following="")):
            self._cut()
        if self._line_breaks:
            self._first_word, self._is_one_line = "", False
        if ends_block:
            self._is_in_list = False
        self._has_gap = True

    def _start_line(self, word: str) -> None:
        """Moves the line's first word to a new phrase, if it is a mark such as "-" or "2."."""
        self._is_one_line = bool(_ONE_LINE_MARK.fullmatch(word))
        item = _ITEM_MARK.fullmatch(word)
        # A wrapped sentence may end in a number too, so only 1 starts a list inside a paragraph.
        if item and item["number"] not in (None, "1") and not self._is_in_list:
            item = item if self._phrase == word else None
        self._is_in_list |= bool(item)
        if (item or self._is_one_line) and self._phrase.endswith(word):
            self._phrase = self._phrase.removesuffix(word)
            self._cut()
            self._phrase = word

    def _add_visible(self, character: str) -> None:
        phrase = self._phrase
        if self._has_gap:
            is_wrapped = self._line_breaks and re.search(r"\w-$", phrase[-2:]) is not None
            if self._is_whole(character):
                self._cut()
            elif phrase and not is_wrapped:  # "well-" and "known" are one word
                self._phrase += " "
        elif character not in CLOSERS + UNSPACED_MARKS:
            last = phrase.rstrip(CLOSERS)[-1:]
            if last and last in UNSPACED_MARKS and self._is_whole(character):
                self._cut()
        word = self._phrase.rpartition(" ")[2]
        if len(self._phrase) >= MOST_PHRASE_CHARACTERS or len(word) >= _MOST_WORD_CHARACTERS:
            self._cut()
        self._phrase += character
        if self._first_word is not None:
            is_short = len(self._first_word) < _LONGEST_MARK
            self._first_word = self._first_word + character if is_short else None
        self._has_gap, self._line_breaks = False, 0

    def _is_whole(self, following: str) -> bool:
        phrase = self._phrase.rstrip(CLOSERS)
        if len(self._phrase) >= _LAST_SPACE:
            return True
        if phrase.endswith("."):
            return _ends_sentence(phrase, following, self._language)
        is_long = len(phrase) >= self._comma_after
        return phrase[-1:] in SENTENCE_MARKS or (is_long and phrase[-1:] in CLAUSE_MARKS)

    def _cut(self) -> None:
        if phrase := self._phrase.strip():
            self._whole.append(unicodedata.normalize("NFC", phrase))
        self._phrase = ""
