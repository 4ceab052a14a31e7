"""The owner's API for models, their jobs and their versions."""

from fastapi import APIRouter

from veilvit_server.api.dependencies import Name, OwnCatalogue, TheEngine
from veilvit_server.store.catalogue import describe
from veilvit_server.store.files import delete_with_files
from veilvit_server.store.versions import find_version, rotate
from veilvit_shared.protocol.messages import (
    JobRequest,
    ModelInfo,
    ModelList,
    ModelRequest,
    RotationRequest,
    ServeRequest,
)

router = APIRouter(prefix="/v1/models")


@router.get("")
def list_models(catalogue: OwnCatalogue) -> ModelList:
    return ModelList(models=catalogue.describe_all())


@router.put("/{name}")
def create_model(name: Name, request: ModelRequest, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.create(name, request)


@router.get("/{name}")
def describe_model(name: Name, catalogue: OwnCatalogue) -> ModelInfo:
    with catalogue.reading(name) as (session, model):
        return describe(session, model)


@router.delete("/{name}", status_code=204)
def delete_model(name: Name, catalogue: OwnCatalogue, engine: TheEngine) -> None:
    with catalogue.writing(name) as (session, model):
        delete_with_files(session, model)
    engine.models.drop_unserved(catalogue.files.database)


@router.post("/{name}/jobs", status_code=202)
def start_job(name: Name, request: JobRequest, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.start_job(name, request)


@router.post("/{name}/cancel")
def cancel_job(name: Name, catalogue: OwnCatalogue) -> ModelInfo:
    return catalogue.cancel_job(name)


@router.put("/{name}/served")
def serve_version(name: Name, request: ServeRequest, catalogue: OwnCatalogue) -> ModelInfo:
    with catalogue.writing(name) as (session, model):
        model.served_version = find_version(session, model, request.version).number
        return describe(session, model)


@router.post("/{name}/rotation")
def rotate_keys(name: Name, request: RotationRequest, catalogue: OwnCatalogue) -> ModelInfo:
    with catalogue.writing(name) as (session, model):
        rotate(session, model, catalogue.find(session, request.successor))
        return describe(session, model)
