"""Queries and answers in the Open Inference Protocol v2, with its binary tensor extension."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt, ValidationError

from veilvit_shared.errors import first_problem
from veilvit_shared.protocol.messages import Message

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_QUERY_IMAGES = 64
MAX_QUERY_BYTES = 32 * 2**20
MAX_JSON_BYTES = 8 * 2**20
# Parsed, JSON takes many times its size, so a tensor's numbers are cut out and read in pieces.
_MAX_HEAD_BYTES = _PIECE_BYTES = 2**16
_DATA = re.compile(rb'"data"\s*:\s*(\[[-+.eE0-9,\s\[\]]*\])')
_DTYPES: dict[str, np.dtype[Any]] = {"UINT8": np.dtype("u1"), "FP32": np.dtype("<f4")}


class Parameters(Message):
    key_id: str | None = Field(default=None, max_length=100)
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    binary_data_size: int | None = None


class Tensor(Message):
    name: str = Field(max_length=100)
    datatype: str = Field(max_length=100)
    shape: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] = Field(max_length=8)
    parameters: Parameters = Parameters()
    data: list[Any] | None = None


class WantedOutput(Message):
    name: str = Field(pattern="^logits$")
    parameters: Parameters = Parameters()


class Query(Message):
    id: str | None = Field(default=None, max_length=200)
    parameters: Parameters = Parameters()
    inputs: list[Tensor] = Field(min_length=1, max_length=1)
    outputs: list[WantedOutput] = Field(default=[], max_length=1)

    @property
    def wants_binary(self) -> bool:
        asked = self.outputs[0].parameters.binary_data if self.outputs else None
        return bool(self.parameters.binary_data_output) if asked is None else asked


class Answer(Message):
    model_name: str
    model_version: str | None = Field(default=None, pattern="^[0-9]{1,10}$")
    id: str | None = None
    outputs: list[Tensor] = Field(min_length=1, max_length=1)


Head = TypeVar("Head", Query, Answer)


def encode_query(tiles: NDArray[np.uint8], key_id: str) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a query."""
    parameters = Parameters(key_id=key_id, binary_data_output=True)
    tensor = _describe("tiles", "UINT8", tiles, binary=True)
    return _frame(Query(parameters=parameters, inputs=[tensor]), tiles)


def encode_answer(
    model: str, version: int, query: Query, logits: NDArray[np.float32]
) -> tuple[bytes, dict[str, str]]:
    """The body and headers of an answer, in the form that `query` asked for."""
    tensor = _describe("logits", "FP32", logits, query.wants_binary)
    answer = Answer(model_name=model, model_version=str(version), id=query.id, outputs=[tensor])
    return _frame(answer, logits.astype(_DTYPES["FP32"]) if query.wants_binary else None)


def split_body(body: bytes, json_length: str | None, kind: type[Head]) -> tuple[Head, memoryview]:
    """A body's JSON head, and its values, as binary or as a list's text. Raises ValueError."""
    if json_length is not None and not (json_length.isdecimal() and int(json_length) <= len(body)):
        raise ValueError(f"{JSON_LENGTH_HEADER} does not fit the body")
    length = len(body) if json_length is None else int(json_length)
    if length > MAX_JSON_BYTES:
        raise ValueError(f"its JSON is over {MAX_JSON_BYTES:,} bytes; use binary tensors")
    head, values = body[: min(length, _MAX_HEAD_BYTES + 1)], memoryview(body)[length:]
    if b'"data"' in head and (listed := _DATA.search(body, 0, length)):
        start, end = listed.span(1)
        head, values = body[:start] + b"[]" + body[end:length], memoryview(body)[start:end]
    if len(head) > _MAX_HEAD_BYTES:
        raise ValueError(
            f"apart from a list of numbers, its JSON is over {_MAX_HEAD_BYTES:,} bytes"
        )
    try:
        return kind.model_validate_json(head), values
    except ValidationError as error:
        raise ValueError(first_problem(error)) from None


def read_tensor(tensor: Tensor, values: memoryview, name: str, datatype: str) -> NDArray[Any]:
    """A tensor's values, which must have this name and datatype. Raises ValueError."""
    if (tensor.name, tensor.datatype) != (name, datatype):
        raise ValueError(
            f"the tensor must be {name!r} of {datatype}, not {tensor.name!r} of {tensor.datatype}"
        )
    dtype = _DTYPES[datatype]
    count = math.prod(tensor.shape)
    if tensor.data is None:
        size = count * dtype.itemsize
        if not tensor.parameters.binary_data_size == len(values) == size:
            raise ValueError(f"shape {tensor.shape} needs {size} bytes of binary data")
        return np.frombuffer(values, dtype).reshape(tensor.shape)
    numbers = np.concatenate(list(_numbers(b"" if tensor.data else values, dtype)))
    if numbers.size != count:
        raise ValueError(f"shape {tensor.shape} needs {count} values, not {numbers.size}")
    return numbers.reshape(tensor.shape)


def _numbers(listed: bytes | memoryview, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    """Those of a JSON list, however it is nested. Other threads get their turns in between."""
    text, start = bytes(listed).translate(None, b"[]"), 0
    while start <= len(text):
        if (end := text.find(b",", start + _PIECE_BYTES)) < 0:
            end = len(text)
        try:
            numbers = np.array(json.loads(b"[%s]" % text[start:end]), np.float64)
        except (ValueError, OverflowError):
            numbers = np.empty(0)
        if not numbers.size:
            raise ValueError("data must be an array of numbers")
        if dtype == np.uint8 and not np.array_equal(numbers, numbers.clip(0, 255).round()):
            raise ValueError("UINT8 data must be whole numbers from 0 to 255")
        yield numbers.astype(dtype)
        start = end + 1


def _describe(name: str, datatype: str, array: NDArray[Any], binary: bool) -> Tensor:
    return Tensor(
        name=name,
        datatype=datatype,
        shape=list(array.shape),
        parameters=Parameters(binary_data_size=array.nbytes if binary else None),
        data=None if binary else array.ravel().tolist(),
    )


def _frame(head: Query | Answer, array: NDArray[Any] | None) -> tuple[bytes, dict[str, str]]:
    text = head.model_dump_json(exclude_defaults=True).encode()
    if array is None:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
    return text + array.tobytes(), headers
