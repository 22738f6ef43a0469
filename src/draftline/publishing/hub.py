"""Uploads an export to the Hugging Face Hub."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors

from draftline.errors import BadInput, DraftlineError, RunFailed


def check_hub_name(name: str | None, option: str) -> None:
    if name is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise BadInput(f"{option} is `{name}`. Give a name on the Hub, as owner/name.")


def open_repository(name: str, public: bool) -> None:
    """Makes the repository if it does not exist. One that is already public is refused unless `public` is set."""
    hub = HfApi()
    with _explained(
        BadInput, f"Can't make {name} on the Hub", "Check the name, and set HF_TOKEN to a token that may write."
    ):
        try:
            hub.create_repo(name, private=not public)
            return
        except errors.HfHubHTTPError:
            if not hub.repo_exists(name):
                raise
        is_private = hub.repo_info(name).private
    if not (is_private or public):
        raise BadInput(f"{name} exists and is public, so everybody would see the drafter. Add --public to allow that.")
    if is_private and public:
        raise BadInput(f"{name} exists and is private. Make it public on the Hub, or leave out --public.")


def upload(out: Path, name: str, message: str) -> None:
    again = f"The export is whole, so try again with `{shlex.join(['hf', 'upload', name, str(out), '.'])}`."
    with _explained(RunFailed, f"Can't upload to {name}", again):
        HfApi().upload_folder(repo_id=name, folder_path=out, commit_message=message)


@contextmanager
def _explained(kind: type[DraftlineError], failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client also raises the errors of its HTTP library and of Xet.
        raise kind(f"{failure}: {' '.join(str(error).split())} {advice}") from None
