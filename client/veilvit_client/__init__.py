"""Query a veilvit model. Photos are encrypted here, and torch is not needed."""

from veilvit_client.client import Client, Prediction, Score
from veilvit_shared.errors import PhotoError, VeilvitError
from veilvit_shared.invitation import Invitation

__all__ = ["Client", "Invitation", "PhotoError", "Prediction", "Score", "VeilvitError"]
