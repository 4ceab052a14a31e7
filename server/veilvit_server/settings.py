"""The server's settings. Each is also an environment variable, with VEILVIT_ in front."""

from pathlib import Path
from typing import Literal

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VEILVIT_", env_ignore_empty=True)

    data: Path = Path("veilvit-data")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    loaded_models: int = Field(default=4, ge=1)
    queued_images: int = Field(default=1024, ge=64)
    lease_seconds: float = Field(default=30, ge=1)

    @property
    def owner_token_file(self) -> Path:
        return self.data / "owner-token"
