"""Paths and URIs as text. Nothing here opens one, so a config or a job is checked without importing pyarrow."""

import os
import re
from urllib.parse import unquote

from shardrec.models.errors import UserError

_PUBLIC_OPTIONS = frozenset(
    """allow_bucket_creation allow_bucket_deletion allow_delayed_open background_writes blob_storage_authority
    buffer_size credential_kind default_block_size dfs_storage_authority enable_tls endpoint_override location
    project_id region replication retry_limit_seconds scheme smart_defaults tls_ca_dir_path tls_ca_file_path
    tls_verify_certificates user""".split()  # noqa: SIM905
)
"""What `pyarrow.fs` reads from a URI's query, less its secrets. Anything else may be a token or a signature."""


def refuse_credentials(text: str) -> None:
    """Refuses text that holds a URI with credentials, and repeats none of it."""
    for scheme, rest in re.findall(r"(?<![\w+])([\w+]+)://(?=(.*))", text):
        # A secret key may hold slashes, so a URI parser would take it for a port and a path.
        password = re.match(r"[^/:?]*:(?!\d+(/|\?|$))\S*@", rest)
        query = re.split(r"\s|,", rest.partition("?")[2])[0]
        options = [unquote(option).partition("=") for option in query.split("&") if option]
        if password or any(key not in _PUBLIC_OPTIONS or "@" in value for key, _, value in options):
            raise UserError(
                f"a {scheme}:// address holds {'credentials' if password else 'a query that may be a credential'}, "
                "which would be logged and saved with the run. Put credentials in the environment, as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3."
            )


def absolute(address: str) -> str:
    """The form of a path or URI that is saved with a run."""
    if "://" not in address:
        return os.path.abspath(os.path.expanduser(address))
    refuse_credentials(address)
    return address


def without_query(address: str) -> str:
    """A URI's query holds the store's settings. In a local path, `?` is part of a name or a pattern."""
    return address.partition("?")[0] if "://" in address else address


def below(address: str, name: str) -> str:
    """The address of `name` in a folder, on the same store."""
    path = without_query(address)
    return f"{path.rstrip('/')}/{name}{address.removeprefix(path)}"
