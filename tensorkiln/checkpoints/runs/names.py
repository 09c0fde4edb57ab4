"""How far training had come, by a checkpoint's name."""

import re
from dataclasses import dataclass
from fractions import Fraction

_GAP = r"[-_=:. ]*"
_NUMBER = (
    r"(?P<digits>[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?(?:e[+-]?[0-9]{1,2}(?![a-z0-9]))?)"
    r"(?:(?P<unit>[kmbt])(?![a-z]))?"
)
# No run takes billions of steps: step-100b is another save of step 100.
_UNITS = {"k": 10**3, "m": 10**6}
_LABEL = (
    r"(?:(?P<epoch>epochs?|(?<![a-z])ep)|(?:global[-_]?)?steps?|iter(?:ation)?s?|updates?"
    r"|(?<![a-z])(?:it|ba|gs))"
)
_LABEL_FIRST = re.compile(_LABEL + _GAP + _NUMBER)
_LABEL_LAST = re.compile(rf"{_NUMBER}{_GAP}{_LABEL}(?![a-z])")
_DATE = re.compile(
    r"(?<![0-9])20[0-9]{2}([-_.]?)(?:0[1-9]|1[0-2])\1(?:0[1-9]|[12][0-9]|3[01])"
    r"(?:[-_t ]?(?:[0-9]{6}|[0-9]{2}(?:[-_:.][0-9]{2}){1,2}))?(?![0-9])"
)
_METRIC = re.compile(
    r"(?:loss|accuracy|perplexity|score|reward|(?<![a-z])(?:acc|ppl|f1|bleu|wer|fid|lr))"
    + _GAP
    + _NUMBER
)
# A number after one of these words counts something else than progress.
_UNLABELLED = re.compile(
    r"(?P<other>(?<![a-z])(?:v|version|rank|seed|fold|fsdp|tp|pp|bs|bf|fp)[-_=]?)?" + _NUMBER
)
_CHECKPOINT = re.compile(rf"(?:checkpoint|ckpt){_GAP}\Z")
_SERIAL = re.compile("(?:rank|seed)?[0-9]*")
_MARKS = {"best", "last", "latest", "final", "tmp"}


@dataclass(frozen=True)
class Progress:
    kind: tuple[str, ...] = ()
    """What is counted, and what stands before it. Only names of one kind can be compared."""
    rank: tuple[Fraction, ...] = ()
    """Within a kind, the later has the higher rank. Empty where the name says nothing."""
    number: int | None = None
    """The step or the epoch; of the two, the one that the name gives last."""
    date: str = ""
    after: tuple[str, ...] = ()
    """The words that follow the count. Others may mean another stage, with its own steps."""

    def is_before(self, other: "Progress") -> bool:
        # A lower step with a later date is a restart, or another run.
        restarted = bool(other.date) and self.date > other.date
        alike = (self.kind, self.after) == (other.kind, other.after)
        return alike and self.rank < other.rank and not restarted


def progress_of(name: str) -> Progress:
    text = _METRIC.sub("|", name.lower())
    found = _DATE.search(text)
    date = re.sub("[^0-9]", "", found[0]).ljust(14, "0") if found else ""
    text = _DATE.sub("|", text)

    labelled = list(_LABEL_LAST.finditer(text))
    if not labelled or re.search("[0-9]", text[labelled[-1].end() :]):
        labelled = list(_LABEL_FIRST.finditer(text))
    counts = {"epoch" if one["epoch"] else "step": one for one in labelled}
    numbers = list(filter(_may_be_a_step, _UNLABELLED.finditer(text)))
    further: list[re.Match[str]] = []
    if not counts and numbers:
        named = (one for one in numbers if _CHECKPOINT.search(text[: one.start()]))
        counts = {"number": next(named, numbers[-1])}
        further = [one for one in numbers if one.start() > counts["number"].start()]
    elif counts.keys() == {"epoch"}:
        # epoch_1_5000 and epoch_2_ckpt_1000 give the step too.
        for one in numbers:
            between = text[counts["epoch"].end() : one.start()]
            if re.fullmatch(rf"[-_]|{_GAP}(?:checkpoint|ckpt){_GAP}", between):
                counts["step"] = one
    if not counts:
        return Progress(("date",), (Fraction(date),), None, date) if date else Progress()

    first, last = (pick(counts.values(), key=lambda one: one.start()) for pick in (min, max))
    if len(last["digits"]) <= 3 and re.match("_[0-9]{3}(?![0-9.])", text[last.end() :]):
        return Progress()  # step_1_000 is a thousand, or one
    before = [word for word in re.findall(r"[^\W_]+", text[: first.start()]) if word not in _MARKS]
    # The epoch goes first, since some trainers count steps within it.
    labels = sorted(counts)
    words = re.findall(r"[^\W_]+", re.sub(r"[0-9]+\.[0-9]+", "", text[last.end() :]))
    number = _value(last)
    return Progress(
        (*labels, "after", *before),
        (*(_value(counts[label]) for label in labels), *map(_value, further)),
        int(number) if number.denominator == 1 else None,
        date,
        tuple(word for word in words if word not in _MARKS and not _SERIAL.fullmatch(word)),
    )


def last_number(name: str) -> int | None:
    """The last run of digits that is no part of a score."""
    numbers = re.findall("[0-9]+", _METRIC.sub("|", name.lower()))
    return int(numbers[-1]) if numbers else None


def _may_be_a_step(found: re.Match[str]) -> bool:
    """Not a score such as 0.91, nor a model's size such as 7b."""
    whole = found["unit"] is None and not re.search("[.e]", found["digits"])
    return not found["other"] and (whole or found["unit"] == "k")


def _value(found: re.Match[str]) -> Fraction:
    return Fraction(found["digits"].replace(",", "")) * _UNITS.get(found["unit"], 1)
