"""The server's settings. Each is also an environment variable, with VEILVIT_ in front."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 2**20
MAX_KEPT_VERSIONS = 100


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VEILVIT_", env_ignore_empty=True)

    data: Path = Path("veilvit-data")
    database_url: SecretStr | None = None
    files_url: str | None = Field(default=None, pattern="^s3://")
    log_format: Literal["auto", "json", "text"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    model_memory_mb: int = Field(default=4096, ge=1)
    queue_mb: int = Field(default=64, ge=1)
    queue_seconds: float = Field(default=2, gt=0)
    requests_per_second: float = Field(default=1000, gt=0)
    largest_model_mb: int = Field(default=2048, ge=1, le=2048)
    owner_storage_mb: int = Field(default=200_000, ge=1)
    owner_models: int = Field(default=100, ge=2)
    kept_versions: int = Field(default=5, ge=1, le=MAX_KEPT_VERSIONS)

    lease_seconds: float = Field(default=30, ge=1)
    turn_seconds: float = Field(default=45, ge=0)
    checkpoint_seconds: float = Field(default=60, ge=0)
    abandon_hours: float = Field(default=7 * 24, gt=0)

    @property
    def owner_token_file(self) -> Path:
        return self.data / "owner-token"
