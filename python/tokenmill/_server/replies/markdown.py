"""Whether a place in a reply is inside Markdown code or a block quote."""

import re

from tokenmill._server.replies.scanning import Parse, Scanner

_PLAIN = re.compile(r"[^`\n]*")
_TICKS = re.compile(r"`*")
_BLANKS = re.compile(r"[ \t\r]*")


class Markdown:
    """Follows CommonMark, but lets a fence close on the line of its text, as models write it."""

    def __init__(self) -> None:
        self.starts_line = True  # The line has only white space so far.
        self.span = 0  # backticks that opened a code span, which counts only if it is closed
        self.span_is_on_line = False
        self._fence = ""
        self._fence_is_on_line = False
        self._indent = 0
        self._may_indent = True  # An indented line is code here, and no part of a paragraph.
        self._line_is_quoted = False
        self._run = ""  # of backticks or tildes, not yet ended
        self._run_length = 0
        self._run_leads = False

    def feed(self, text: str) -> None:
        for character in text:
            self._end_run(character)
            if character == "\n":
                self._end_line()
            elif character in " \t\r":
                self._indent += self.starts_line * (4 if character == "\t" else 1)
            else:
                if character in "`~":
                    self._run_leads = self._run_leads if self._run else self.starts_line
                    self._run, self._run_length = character, self._run_length + 1
                if self.starts_line:
                    self._line_is_quoted = character == ">" or self._is_indented
                    self.starts_line = False

    def is_in_block(self, following: str) -> bool:
        """Whether the character that follows the text so far is in a block of code or a quote."""
        self._end_run(following)
        return bool(self._fence) or self._line_is_quoted or (self.starts_line and self._is_indented)

    @property
    def _is_indented(self) -> bool:
        return self._may_indent and self._indent >= 4

    def _end_line(self) -> None:
        if self.starts_line:
            self.span = 0
        self._may_indent = self.starts_line or self._is_indented
        self.starts_line, self._indent = True, 0
        self._line_is_quoted = self._fence_is_on_line = self.span_is_on_line = False

    def _end_run(self, following: str) -> None:
        if self._run in ("", following):
            return
        run, self._run, self._run_length = self._run * self._run_length, "", 0
        if self._fence:
            stands_alone = following in "\r\n" or (self._run_leads and not following.isalnum())
            if run.startswith(self._fence) and (stands_alone or self._fence_is_on_line):
                self._fence = ""
        elif run[0] == "`" and len(run) == self.span:
            self.span = 0
        elif self._run_leads and len(run) >= 3:
            self._fence, self._fence_is_on_line, self.span = run, True, 0
        elif run[0] == "`" and not self.span:
            self.span, self.span_is_on_line = len(run), True


def to_end_of_span(scanner: Scanner, ticks: int) -> Parse[bool]:
    """Takes text up to the backticks that close a span. False if the paragraph ends first."""
    while character := (yield from scanner.peek()):
        start = scanner.at
        if character == "`":
            if len((yield from scanner.run(_TICKS))) == ticks:
                scanner.at = start
                return True
        elif not scanner.arrived(_PLAIN):
            scanner.at += 1
            yield from scanner.run(_BLANKS)
            if (yield from scanner.peek()) == "\n" and ticks < 3:
                return False
    return False
