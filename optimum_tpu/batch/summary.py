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
            cause = _NUMBER.sub("N", _QUOTED_VALUE.sub("", _PLACE.sub("", entry.error)))
            self.causes[cause if cause in self.causes or len(self.causes) < _MAX_CAUSES else _OTHER_CAUSES] += 1

    @property
    def failures(self) -> int:
        return self.causes.total()

    def report(self, output: str, earlier: "Summary", seconds: float, work: str) -> str:
        """Returns the words that end a job, whose output had the `earlier` rows before it ran for `seconds`."""
        verb = {"generate": "generated", "score": "scored", "embed": "embedded"}[work]
        tokens, earlier_tokens = (x.prompt_tokens if work == "embed" else x.new_tokens for x in (self, earlier))
        held = f"{self.rows} rows are in {output}" + (f", {earlier.rows} from an earlier run" if earlier.rows else "")
        lines = [f"{held}: {self.rows - self.failures} done, {self.failures} failed, {self.cut_rows} cut by length."]
        if self.failures:
            lines.append("The failed rows have an `error`, and --retry-errors runs them again:")
            lines += (f"{count:>9}  {cause}" for cause, count in self.causes.most_common())
        in_prompts = "" if work == "embed" else f"{self.prompt_tokens} in the prompts, "
        lines.append(f"Tokens: {in_prompts}{tokens} {verb}.")
        if rows := self.rows - earlier.rows:
            rate = (tokens - earlier_tokens) / seconds
            lines.append(f"This run: {rows} rows in {seconds:.1f} s, at {rate:.0f} {verb} tokens/s.")
        return "\n".join(lines)
