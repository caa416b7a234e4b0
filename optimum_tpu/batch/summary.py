"""Counts what a job's rows came to."""

import re
from collections import Counter
from dataclasses import dataclass, field

_PLACE = re.compile(r"^.*?\b(?:line|row) \d+(?: \(item \d+\))?: ", re.DOTALL)
# What tells two errors of one cause apart: a row's own values, and numbers.
_QUOTED_VALUE = re.compile(r"(?:, not |: ['\"]| \(the fields ).*", re.DOTALL)
_NUMBER = re.compile(r"\b\d+\b")
_MAX_CAUSES = 20
_OTHER_CAUSES = "other causes"
_VERBS = {"generate": "generated", "score": "scored", "embed": "embedded"}


@dataclass(frozen=True)
class Entry:
    """What a job needs to know of a result that is in its output."""

    position: int
    error: str | None = None
    was_cut: bool = False  # by length
    prompt_tokens: int = 0
    new_tokens: int = 0  # generated, or scored


@dataclass
class Summary:
    rows: int = 0
    cut_rows: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0
    causes: Counter[str] = field(default_factory=Counter)

    def add(self, entry: Entry) -> None:
        self.rows += 1
        self.cut_rows += entry.was_cut
        self.prompt_tokens += entry.prompt_tokens
        self.new_tokens += entry.new_tokens
        if entry.error is not None:
            cause = _general_cause(entry.error)
            is_listed = cause in self.causes or len(self.causes) < _MAX_CAUSES
            self.causes[cause if is_listed else _OTHER_CAUSES] += 1

    @property
    def failures(self) -> int:
        return self.causes.total()

    def report(self, output: str, earlier: "Summary", seconds: float, work: str) -> str:
        """Returns the words that end a job, whose output had the `earlier` rows before it ran for `seconds`."""
        held = f"{self.rows} rows are in {output}"
        if earlier.rows:
            held += f", {earlier.rows} from an earlier run"
        lines = [f"{held}: {self.rows - self.failures} done, {self.failures} failed, {self.cut_rows} cut by length."]
        if self.failures:
            lines.append("The failed rows have an `error`, and --retry-errors runs them again:")
            lines += (f"{count:>9}  {cause}" for cause, count in self.causes.most_common())

        verb = _VERBS[work]
        tokens = self._tokens_of(work)
        in_prompts = "" if work == "embed" else f"{self.prompt_tokens} in the prompts, "
        lines.append(f"Tokens: {in_prompts}{tokens} {verb}.")
        if rows := self.rows - earlier.rows:
            rate = (tokens - earlier._tokens_of(work)) / seconds
            lines.append(f"This run: {rows} rows in {seconds:.1f} s, at {rate:.0f} {verb} tokens/s.")
        return "\n".join(lines)

    def _tokens_of(self, work: str) -> int:
        """Returns how many tokens were generated, scored or embedded."""
        return self.prompt_tokens if work == "embed" else self.new_tokens


def _general_cause(error: str) -> str:
    """Returns a row's error without its place, its quoted values and its numbers, so that like errors add up."""
    without_place = _PLACE.sub("", error)
    without_values = _QUOTED_VALUE.sub("", without_place)
    return _NUMBER.sub("N", without_values)
