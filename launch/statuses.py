"""The exit statuses by which a job tells its scheduler whether starting it again can help."""

import errno
import os
import re

from shardrec.models.errors import TransientError, UserError
from shardrec.trainer.run.preemption import Preempted

STOPPED = Preempted.status
MISTAKE = os.EX_CONFIG
"""Of a rank or a node under TorchX, when the config or the data is wrong. The plain command line gives 1."""

MISTAKE_FILE = "SHARDREC_MISTAKE_FILE"
"""The variable in which a Slurm script names a file, for a node to create when it ends with MISTAKE."""

_NOT_THERE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR}
_WRONG_PATH = _NOT_THERE | {errno.EACCES, errno.EPERM, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG}
_FROM_A_STORE = re.compile(r"AWS Error|google::cloud::Status|Azure Error|HDFS ")
"""How Arrow's clients word their failures. They have no classes of their own, and often no errno."""


def is_mistake(error: BaseException) -> bool:
    """Whether the same job would fail again on any machine. In doubt it is not: a lost job costs more than a retry."""
    if isinstance(error, TransientError | Preempted):
        return False
    if isinstance(error, OSError):
        return error.errno in _WRONG_PATH and not _may_pass(error)
    return isinstance(error, UserError) and not _may_pass(error.__cause__)


def _may_pass(cause: BaseException | None) -> bool:
    if cause is None:
        return False
    if isinstance(cause, TransientError | MemoryError | ConnectionError | TimeoutError):
        return True
    if not isinstance(cause, OSError):
        return _may_pass(cause.__cause__)
    if _FROM_A_STORE.search(str(cause)):  # Even a refusal: credentials expire, and are renewed.
        return cause.errno not in _NOT_THERE and "NO_SUCH_BUCKET" not in str(cause)
    return cause.errno is not None and cause.errno not in _WRONG_PATH  # Arrow gives a corrupt file no errno.
