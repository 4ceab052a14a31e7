"""The names that data sets give to splits, masks, groups and missing labels."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation", "holdout"), "test"),
}
# Hugging Face's and Roboflow's, which lie among the photos.
OWN_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv")
_FILLERS = "set|data|dataset|images?|imgs?|photos|split|public|private|final|flag"
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_NAMES)})(?:{_FILLERS})?")


def _whole(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern})\Z", re.IGNORECASE)


IMAGES = _whole("images?|imgs?|photos|jpegimages")
MASKS = _whole(r"(.+[ _-])?(masks?|annotations?|seg|segmentations?|labels?|gt|ground[ _-]?truth)")
MASK_SUFFIX = _whole(r"[ _-](masks?|seg|segmentation|gt)([ _-]\d+)?")
# These divide a data set, and so do the next, unless they are what is to be told apart.
PARTS = _whole(r"(.*[ _-])?(fold|part|batch|chunk|shard)[ _-]?\d+")
GROUPS = _whole(
    r"(patient|subject|participant|case|study|series|site|hospital|cent(er|re)|session)"
    r"([ _-]?\d.*|[ _-].+)|(p|pt|sub)[ _-]?\d+|(19|20)\d\d([._-]?\d\d){0,2}"
)
NO_LABEL = _whole(
    r"|\?|(?-i:NA|na)|#?n/a|<na>|nan|null|_?(no|un|to)[ _-]?(label(l?ed)?|sort(ed)?|classified)"
)
MAYBE_NO_LABEL = _whole("none|unknown|-1?")


def splits_among(names: Iterable[str], hold_classes: bool = False) -> dict[str, str]:
    """The split that each name stands for, if any.

    "seg_test" is one beside "seg_train". "test tube" is none beside "train station", unless they
    are folders that `hold_classes`.
    """
    found = {name: parts for name in names if (parts := _split_and_rest(name))}
    alike = defaultdict(set)
    for split, rest in found.values():
        alike["" if hold_classes else rest].add(split)
    return {
        name: split
        for name, (split, rest) in found.items()
        if not rest or len(alike["" if hold_classes else rest]) > 1
    }


@functools.lru_cache(maxsize=256)
def split_of(name: str) -> str | None:
    return splits_among([name]).get(name)


def mentions_test(name: str) -> bool:
    found = _split_and_rest(name)
    return found is not None and found[0] == "test"


def plain_spelling(label: str) -> str:
    """Without what a reader would overlook: case, width, spacing and invisible characters."""
    folded = unicodedata.normalize("NFKC", label).casefold().replace("_", " ")
    folded = re.sub(r"^(\d+)\.0$", r"\1", folded).rstrip(".")
    return " ".join("".join(c for c in folded if unicodedata.category(c) != "Cf").split())


def _split_and_rest(name: str) -> tuple[str, str] | None:
    words = re.findall(r"[^\W\d_]+", plain_spelling(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
    splits = {SPLIT_NAMES[found[1]] for found in map(_SPLIT_WORD.fullmatch, words) if found}
    splits -= {"validation"} if "train" in splits else set()  # as in train_val
    if len(splits) != 1:
        return None
    rest = [word for word in words if not _SPLIT_WORD.fullmatch(word)]
    says_so = splits != {"train"} and any(re.fullmatch("set|images|photos", word) for word in rest)
    return splits.pop(), " ".join(w for w in rest if not (says_so or re.fullmatch(_FILLERS, w)))
