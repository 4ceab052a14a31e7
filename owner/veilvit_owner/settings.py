"""The owner's settings. Each is also an environment variable, with VEILVIT_ in front."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from veilvit_shared.errors import InputError, first_problem

_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VEILVIT_", env_ignore_empty=True)

    server: str = "http://127.0.0.1:8420"
    token: SecretStr | None = None
    home: Path = Path("~/.veilvit")
    allow_http: bool = False
    ca_file: Path | None = None

    @classmethod
    def read(cls, **given: Any) -> Self:
        """What is given, and the environment for whatever is None."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            hint = "Correct that VEILVIT_ variable."
            raise InputError(f"Bad setting: {first_problem(error)}.", hint) from None

    def owner_token(self) -> str:
        if self.token is None:
            raise InputError(
                "No owner token was given.",
                "Set VEILVIT_TOKEN to the text of owner-token in the server's data folder.",
            )
        return self.token.get_secret_value().strip()

    def authority(self) -> str | None:
        """Only the certificates: they go into invitations, and the file may also hold a key."""
        if self.ca_file is None:
            return None
        found = re.findall(_CERTIFICATE, self.ca_file.read_text("ascii", errors="replace"))
        if not found:
            raise InputError(f"{self.ca_file} holds no certificate.", "Give the CA's, as PEM.")
        return "\n".join(found)
