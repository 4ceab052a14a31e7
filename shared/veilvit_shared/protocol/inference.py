"""Queries and answers in the Open Inference Protocol v2, with its binary tensor extension."""

import math
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt, ValidationError

from veilvit_shared.errors import first_problem
from veilvit_shared.protocol.messages import Message

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_QUERY_IMAGES = 64
MAX_QUERY_BYTES = 32 * 2**20
MAX_JSON_BYTES = 8 * 2**20  # parsed, JSON takes many times its size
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
    """A body's JSON head and the binary data after it. Raises ValueError."""
    if json_length is not None and not (json_length.isdecimal() and int(json_length) <= len(body)):
        raise ValueError(f"{JSON_LENGTH_HEADER} does not fit the body")
    length = len(body) if json_length is None else int(json_length)
    if length > MAX_JSON_BYTES:
        raise ValueError(f"its JSON is over {MAX_JSON_BYTES:,} bytes; use binary tensors")
    try:
        return kind.model_validate_json(body[:length]), memoryview(body)[length:]
    except ValidationError as error:
        raise ValueError(first_problem(error)) from None


def read_tensor(tensor: Tensor, binary: memoryview, name: str, datatype: str) -> NDArray[Any]:
    """A tensor's values, which must have this name and datatype. Raises ValueError."""
    if (tensor.name, tensor.datatype) != (name, datatype):
        raise ValueError(
            f"the tensor must be {name!r} of {datatype}, not {tensor.name!r} of {tensor.datatype}"
        )
    dtype = _DTYPES[datatype]
    count = math.prod(tensor.shape)
    if tensor.data is None:
        size = count * dtype.itemsize
        if not tensor.parameters.binary_data_size == len(binary) == size:
            raise ValueError(f"shape {tensor.shape} needs {size} bytes of binary data")
        return np.frombuffer(binary, dtype).reshape(tensor.shape)
    try:
        numbers = np.array(tensor.data, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("data must be an array of numbers") from None
    if numbers.size != count:
        raise ValueError(f"shape {tensor.shape} needs {count} values, not {numbers.size}")
    if datatype == "UINT8" and not np.array_equal(numbers, numbers.clip(0, 255).round()):
        raise ValueError("UINT8 data must be whole numbers from 0 to 255")
    return numbers.astype(dtype).reshape(tensor.shape)


def _describe(name: str, datatype: str, array: NDArray[Any], binary: bool) -> Tensor:
    return Tensor(
        name=name,
        datatype=datatype,
        shape=list(array.shape),
        parameters=Parameters(binary_data_size=array.nbytes if binary else None),
        data=None if binary else array.ravel().tolist(),
    )


def _frame(head: Query | Answer, array: NDArray[Any] | None) -> tuple[bytes, dict[str, str]]:
    json = head.model_dump_json(exclude_defaults=True).encode()
    if array is None:
        return json, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(json))}
    return json + array.tobytes(), headers
