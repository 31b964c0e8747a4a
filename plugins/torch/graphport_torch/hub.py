"""For loaders of models on the Hugging Face hub. They must require ``huggingface-hub``."""

from __future__ import annotations

import os
from pathlib import Path

from graphport.plugin import RequestError, UnavailableError, brief, depends_on
from graphport_torch._state import patched

__all__ = ["ModelFiles"]

_NO_TELEMETRY = "HF_HUB_DISABLE_TELEMETRY"


class ModelFiles:
    """The files of a model, which are downloaded when they are asked for.

    Args:
        place: A folder, or "OWNER/NAME" on the hub, with "@REVISION" if it is not the latest.
    """

    def __init__(self, place: Path | str) -> None:
        self._place = place

    def find(self, *names: str) -> Path | None:
        """The first of some files that the model has.

        Args:
            *names: Their names.
        """
        unreachable = None
        for name in names:
            try:
                if found := self._find(name):
                    return found
            except UnavailableError as error:
                # Offline, a file that is not in the cache may be one that the model lacks.
                unreachable = unreachable or error
        if unreachable:
            raise unreachable
        return None

    def _find(self, file: str) -> Path | None:
        if isinstance(self._place, Path):
            depends_on(self._place / file)
            return self._place / file if (self._place / file).is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download

        repository, _, revision = self._place.partition("@")
        try:
            # The hub's client reads the constant, and its compiled downloader the variable.
            with (
                patched(vars(constants), {_NO_TELEMETRY: True}),
                patched(os.environ, {_NO_TELEMETRY: "1"}),
            ):
                return Path(hf_hub_download(repository, file, revision=revision or None))
        except errors.LocalEntryNotFoundError as error:
            raise UnavailableError(
                f"{repository} could not be fetched from the Hugging Face hub, "
                "and is not in its cache.",
                "Check the name and the connection, or give a folder with config.json and the "
                "weights.",
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        ) as error:
            raise RequestError(
                f"The Hugging Face hub has no model {self._place} that you may read.",
                "Check the name. For a private or gated model, log in with `hf auth login`.",
            ) from error
        except errors.HfHubHTTPError as error:
            raise UnavailableError(
                f"The hub refused {repository}. {brief(error)}", "Try again later."
            ) from error
