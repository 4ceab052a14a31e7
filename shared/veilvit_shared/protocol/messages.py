"""The JSON messages of the management API under /v1, and the limits that both ends know."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from veilvit_shared.errors import ConflictError, InputError, NotFoundError
from veilvit_shared.protocol.backbones import ARCHITECTURES, Geometry, Pooling, geometry_of

CHECKSUM_HEADER = "X-Checksum-SHA256"
KEY_HEADER, REVISION_HEADER = "X-Key-Id", "X-Revision"
MAX_EVENTS = 100
MAX_CLASSES = 10_000
MAX_EPOCHS = 1000
MAX_SHARDS = 100_000
MAX_SHARD_IMAGES = 10_000
MAX_SHARD_BYTES = 64 * 2**20
MAX_WEIGHTS_BYTES = 2 * 2**30
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"

ModelName = Annotated[str, Field(pattern=NAME_PATTERN)]
Token = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,200}$", repr=False)]
Identifier = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # the SHA-256 of an encrypted file
Revision = Annotated[int, Field(ge=0, lt=2**31)]  # it grows whenever a model's photos change
Time = Annotated[float, Field(ge=0, le=2e10)]  # seconds since 1970
VersionNumber = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Split = Literal["train", "validation"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ServedPrecision = Literal["fp32", "bf16", "int8", "int8+bf16"]
SPLITS: tuple[Split, ...] = ("train", "validation")
JOB_STATES: tuple[JobState, ...] = get_args(JobState)
ACTIVE_STATES: tuple[JobState, ...] = ("queued", "running")


def checked_name(name: str, of: str = "a model") -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"{name!r} can't be {of}'s name.",
            "Use up to 64 ASCII letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit.",
        )
    return name


class Message(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True
    )


class NetworkSpec(Message):
    """All that the server needs to build a network."""

    architecture: str
    classes: int = Field(ge=2, le=MAX_CLASSES)
    tiles: int = Field(ge=1)
    # Only "per_tile" says where a tile was cut. Otherwise all tiles share one position row, or
    # they take "arbitrary" ones, in the order in which they come.
    positions: Literal["per_tile", "shared", "arbitrary"]
    pooling: Pooling
    patch: int | None = None  # if not the architecture's own

    @model_validator(mode="after")
    def _fits_the_architecture(self) -> Self:
        if self.architecture not in ARCHITECTURES:
            raise ValueError("the architecture is not on the allow-list")
        sizes = ARCHITECTURES[self.architecture].patch_sizes
        if self.patch is not None and self.patch not in sizes:
            raise ValueError(f"the patch size must be {sizes[0]} to {sizes[-1]}")
        whole = self.tiles == self.geometry.grid**2
        if not self.geometry.can_read(self.tiles, self.pooling) or (self.ordered and not whole):
            raise ValueError(f"the architecture can't read {self.tiles} tiles in this way")
        return self

    def with_classes(self, classes: int) -> Self:
        return self.model_copy(update={"classes": classes})

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.architecture, self.patch)

    @property
    def ordered(self) -> bool:
        return self.positions == "per_tile"

    @property
    def reads_whole_photos(self) -> bool:
        """Once decrypted. Any other network has learned from scrambled tiles."""
        return self.ordered and self.geometry.has_positions

    @property
    def depth(self) -> int:
        return self.geometry.depth

    @property
    def values(self) -> int:
        """How many values a tile has."""
        return 3 * self.geometry.tile**2


class EpochSchedule(Message):
    """timm's CosineLRScheduler, stepped once an epoch. Rates are shares of the peak."""

    warm_up_epochs: int = Field(default=0, ge=0, le=MAX_EPOCHS)
    first: Share = 1
    last: Share = 1


class Recipe(Message):
    """How to fine-tune."""

    epochs: int = Field(ge=1, le=MAX_EPOCHS)  # at most, if there is `patience`
    patience: int | None = Field(default=None, ge=1, le=MAX_EPOCHS)  # epochs with no gain
    cool_down: bool = False  # the rate is constant until the last epoch, which uses all tiles
    batch_size: int = Field(default=32, ge=1, le=256)
    learning_rate: float = Field(default=1e-4, gt=0, le=1)
    head_learning_rate: float = Field(default=3e-4, gt=0, le=1)
    head_start: Literal["fitted", "zero", "random"] = "fitted"
    momentum: float | None = Field(default=None, gt=0, lt=1)  # for SGD, in place of AdamW
    schedule: EpochSchedule | None = None  # in place of a warm-up and a cosine over the steps
    clip_gradients: bool = True
    weight_decay: Share = 0.05
    label_smoothing: Share = 0
    balance_classes: bool = False
    dropout: float = Field(default=0, ge=0, lt=1)  # before the head
    tile_keep: float = Field(default=1, gt=0, le=1)
    tile_loss: float = Field(default=0, ge=0, le=10)  # the weight of classifying each tile alone
    answer_in_sets: bool = False  # of as many tiles as a step keeps, whose scores are averaged
    frozen_blocks: int = Field(default=0, ge=0, le=100)  # transformer layers, and the embedding
    averaging: Share = 0  # the share of all steps that the kept weights are a running mean of
    seed: int = Field(default=0, ge=0, lt=2**32)


class ModelRequest(Message):
    key_id: Identifier
    network: NetworkSpec


class JobRequest(Message):
    recipe: Recipe


class EpochResult(Message):
    epoch: int
    train_loss: float
    validation_loss: float
    validation_accuracy: Share


class Progress(Message):
    fraction: Share = 0
    seconds_left: float | None = Field(default=None, ge=0, le=1e9)
    history: list[EpochResult] = Field(default=[], max_length=MAX_EPOCHS + 1)
    kept_epoch: int | None = None
    validation_images: int | None = Field(default=None, ge=1, lt=2**31)

    @property
    def best(self) -> EpochResult | None:
        """The epoch that is kept."""
        return next((each for each in self.history if each.epoch == self.kept_epoch), None)


class JobEvent(Message):
    time: Time
    text: str = Field(max_length=2000)


class JobInfo(Message):
    state: JobState
    recipe: Recipe
    shards: dict[Split, int]
    revision: Revision | None  # of the photos that it trains on
    progress: Progress
    hardware: str | None = Field(max_length=200)
    error: str | None = Field(max_length=2000)
    events: list[JobEvent] = Field(max_length=MAX_EVENTS)


class Serving(Message):
    """How a version is run, and how that compared with fp32 on validation."""

    precision: ServedPrecision = "fp32"  # on a processor
    gpu_precision: Literal["fp32", "bf16"] = "fp32"
    agreement: Share = 1
    set_size: int | None = Field(default=None, ge=1)  # if not all tiles are read at once

    def __str__(self) -> str:
        on_gpu = f" or {self.gpu_precision} on a GPU" * (self.gpu_precision != "fp32")
        return self.precision + on_gpu + f", {self.set_size} tiles at a time" * bool(self.set_size)


class Comparison(Message):
    """A new version and the one that was served, on the same validation photos."""

    version: VersionNumber
    accuracy: Share
    new_accuracy: Share
    clearly_worse: bool  # then the new one was not served


class VersionInfo(Message):
    number: VersionNumber
    created: Time
    images: int
    classes: int = Field(ge=2, le=MAX_CLASSES)
    validation_accuracy: Share | None
    progress: Progress = Progress()  # of the job that made it
    serving: Serving
    preparing: bool = False  # it answers in fp32 until a faster precision has been tried
    comparison: Comparison | None
    learned_from_removed: bool  # it was trained on photos that the model no longer holds
    to_erase: bool  # as soon as a version without this mark is served


class ModelInfo(Message):
    name: ModelName
    key_id: Identifier
    revision: Revision
    network: NetworkSpec
    added_classes: list[Identifier] = Field(max_length=MAX_CLASSES)
    has_weights: bool
    images: dict[Split, int]
    served_version: VersionNumber | None
    versions: list[VersionInfo] = Field(max_length=1000)
    job: JobInfo | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def served(self) -> bool:
        return self.served_version is not None

    @property
    def served_info(self) -> VersionInfo | None:
        return next((each for each in self.versions if each.number == self.served_version), None)

    def version(self, number: int | None = None) -> VersionInfo:
        """By default the served one. One that is not kept is a NotFoundError."""
        if not (number := self.served_version if number is None else number) and not self.versions:
            raise ConflictError(f"Model {self.name!r} is not trained yet.", "Train it first.")
        if found := next((each for each in self.versions if each.number == number), None):
            return found
        kept = ", ".join(str(each.number) for each in self.versions) or "none"
        raise NotFoundError(f"Model {self.name!r} has no version {number}.", f"It has {kept}.")

    @property
    def state(self) -> str:
        return self.job.state if self.job else "not trained"


class ModelList(Message):
    models: list[ModelInfo]


ShardsBySplit = Annotated[
    dict[Split, Annotated[list[Checksum], Field(max_length=MAX_SHARDS)]], Field(min_length=2)
]


class Contents(Message):
    """What the server has of a model."""

    model: ModelInfo
    shards: ShardsBySplit  # those that the model holds
    images: dict[Checksum, int]  # in each of them
    staged: list[Checksum]  # files that have arrived, and that it does not hold yet


class ContentsRequest(Message):
    """The photos that a model is to hold from now on."""

    revision: Revision  # the new one
    shards: ShardsBySplit
    added_classes: list[Identifier] = Field(default=[], max_length=MAX_CLASSES)
    erase: bool = False  # the versions that were trained on removed photos too
    recipe: Recipe | None = None  # by which to train on them


class ShardEdit(Message):
    """A label for each image of a shard, or None to leave it out."""

    labels: list[Annotated[int, Field(ge=0, lt=MAX_CLASSES)] | None] = Field(
        min_length=1, max_length=MAX_SHARD_IMAGES
    )


class StoredFile(Message):
    checksum: Checksum


class ServeRequest(Message):
    version: VersionNumber


class RotationRequest(Message):
    """A staged file under the new key for each of a model's files."""

    key_id: Identifier
    weights: Checksum
    versions: dict[VersionNumber, Checksum] = Field(max_length=1000)
    shards: ShardsBySplit


class InvitationRequest(Message):
    seconds: float | None = Field(default=None, gt=0, le=4e9)  # until it expires


class InvitationInfo(Message):
    id: Identifier
    created: Time
    expires: Time | None
    last_used: Time | None = None
    label: str | None = None  # the owner's own, which the server never has


class InvitationList(Message):
    invitations: list[InvitationInfo]


class IssuedToken(InvitationInfo):
    token: Token


class ErrorReply(Message):
    error: str = Field(max_length=2000)
    hint: str = Field(default="", max_length=2000)
    code: str = ""
