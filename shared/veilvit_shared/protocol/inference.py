"""Queries and answers in the Open Inference Protocol v2, with its binary tensor extension."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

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
_DATA = re.compile(rb'"data"\s*:\s*(\[[-+.eE0-9,\s\[\]]*\])(?=\s*(?:}|,\s*"))')
Outputs = dict[str, NDArray[np.float32]]  # by name, each with a row for every image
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
    name: Literal["logits", "unfamiliarity"]
    parameters: Parameters = Parameters()


class Query(Message):
    id: str | None = Field(default=None, max_length=200)
    parameters: Parameters = Parameters()
    inputs: list[Tensor] = Field(min_length=1, max_length=1)
    outputs: list[WantedOutput] = Field(default=[], max_length=2)

    @property
    def wanted(self) -> dict[str, bool]:
        """The outputs to answer with, and whether each is to be binary."""
        usual = bool(self.parameters.binary_data_output)
        return {
            output.name: usual if (own := output.parameters.binary_data) is None else own
            for output in self.outputs or [WantedOutput(name="logits")]
        }


class Answer(Message):
    model_name: str
    model_version: str | None = Field(default=None, pattern="^[0-9]{1,10}$")
    id: str | None = None
    outputs: list[Tensor] = Field(max_length=2)


Head = TypeVar("Head", Query, Answer)


def encode_query(tiles: NDArray[np.uint8], key_id: str) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a query."""
    parameters = Parameters(key_id=key_id, binary_data_output=True)
    tensor = _describe("tiles", "UINT8", tiles, binary=True)
    outputs = [WantedOutput(name="logits"), WantedOutput(name="unfamiliarity")]
    return _frame(Query(parameters=parameters, inputs=[tensor], outputs=outputs), [tiles])


def encode_answer(
    model: str, version: int, query: Query, outputs: Outputs
) -> tuple[bytes, dict[str, str]]:
    """The body and headers of an answer, in the form that `query` asked for."""
    given = [(name, binary) for name, binary in query.wanted.items() if name in outputs]
    tensors = [_describe(name, "FP32", outputs[name], binary) for name, binary in given]
    answer = Answer(model_name=model, model_version=str(version), id=query.id, outputs=tensors)
    return _frame(answer, [outputs[n].astype(_DTYPES["FP32"]) for n, binary in given if binary])


def read_outputs(answer: Answer, values: memoryview) -> Outputs:
    """The logits, and any unfamiliarity after them. Raises ValueError."""
    outputs = {}
    for tensor, name in zip(answer.outputs, ("logits", "unfamiliarity"), strict=False):
        size = None if tensor is answer.outputs[-1] else tensor.parameters.binary_data_size
        outputs[name], values = read_tensor(tensor, values[:size], name, "FP32"), values[size:]
    if not outputs:
        raise ValueError("it has no scores")
    return outputs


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


def _frame(head: Query | Answer, arrays: list[NDArray[Any]]) -> tuple[bytes, dict[str, str]]:
    text = head.model_dump_json(exclude_defaults=True).encode()
    if not arrays:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
    return b"".join([text, *(array.tobytes() for array in arrays)]), headers
