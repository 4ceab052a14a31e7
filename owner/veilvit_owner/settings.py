"""The owner's settings. Each is also an environment variable, with VEILVIT_ in front."""

from pathlib import Path
from typing import Any, Self

from pydantic import SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from veilvit_shared.errors import InputError, first_problem


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VEILVIT_", env_ignore_empty=True)

    server: str = "http://127.0.0.1:8420"
    token: SecretStr
    home: Path = Path("~/.veilvit")
    allow_http: bool = False

    @classmethod
    def read(cls, **given: Any) -> Self:
        """What is given, and the environment for whatever is None."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            if error.errors()[0]["loc"] == ("token",):
                raise InputError(
                    "No owner token was given.",
                    "Set VEILVIT_TOKEN to the text of owner-token in the server's data folder.",
                ) from None
            hint = "Correct that VEILVIT_ variable."
            raise InputError(f"Bad setting: {first_problem(error)}.", hint) from None
