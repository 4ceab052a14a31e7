"""The names that data sets give to splits, masks, groups and missing labels."""

import re
import unicodedata
from collections.abc import Iterable

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
}
# Hugging Face's and Roboflow's, which lie among the photos.
OWN_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv")
_FILLERS = "set|data|dataset|images?|imgs?|photos|split|public|private|final"
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_NAMES)})(?:{_FILLERS})?")


def _whole(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern})\Z", re.IGNORECASE)


IMAGES = _whole("images?|imgs?|photos|jpegimages")
MASKS = _whole(r"(.+[ _-])?(masks?|annotations?|segmentations?|labels|gt|ground[ _-]?truth)")
MASK_SUFFIX = _whole(r"[ _-](mask|seg|segmentation|gt)([ _-]\d+)?")
# These divide a data set, and so do the next, unless they are what is to be told apart.
PARTS = _whole(r"(.*[ _-])?(fold|part|batch|chunk|shard)[ _-]?\d+")
GROUPS = _whole(
    r"(patient|subject|participant|case|study|series|site|hospital|cent(er|re)|session)"
    r"([ _-]?\d.*|[ _-].+)|(p|pt|sub)[ _-]?\d+|(19|20)\d\d([._-]?\d\d){0,2}"
)
NO_LABEL = _whole(r"|[?-]|#?n/?a|<na>|nan|null|(no|un)[ _-]?(label(l?ed)?|sorted|classified)")
MAYBE_NO_LABEL = _whole("none|unknown|-1")


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split that each name stands for, if any.

    "seg_test" is one beside "seg_train", but "test tube" is none beside "train station".
    """
    found = {name: parts for name in names if (parts := _split_and_rest(name))}
    alike: dict[str, set[str]] = {}
    for split, rest in found.values():
        alike.setdefault(rest, set()).add(split)
    return {n: split for n, (split, rest) in found.items() if not rest or len(alike[rest]) > 1}


def split_of(name: str) -> str | None:
    return splits_among([name]).get(name)


def plain_spelling(label: str) -> str:
    """Without what a reader would overlook: case, width, spacing and invisible characters."""
    folded = unicodedata.normalize("NFKC", label).casefold().replace("_", " ")
    return " ".join("".join(c for c in folded if unicodedata.category(c) != "Cf").split())


def _split_and_rest(name: str) -> tuple[str, str] | None:
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {SPLIT_NAMES[found[1]] for found in map(_SPLIT_WORD.fullmatch, words) if found}
    rest = (w for w in words if not (_SPLIT_WORD.fullmatch(w) or re.fullmatch(_FILLERS, w)))
    return (splits.pop(), " ".join(rest)) if len(splits) == 1 else None
