"""The releases of torch, TorchRec and FBGEMM that work together, and the commands that install them.

Their own metadata does not enforce a match, and a mismatched FBGEMM can crash the process that imports it.
"""

import os
import re
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

MATCHED = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
"""For each release of torch, that of TorchRec and of FBGEMM."""

MODULES = {"torch": "torch", "torchrec": "TorchRec", "fbgemm_gpu": "FBGEMM"}

_STAMPS = {"torch": "version.py", "torchrec": "version.py", "fbgemm_gpu": "docs/target.default.json.py"}
"""The file in which each library's build wrote its version."""


class Installed(NamedTuple):
    version: str
    folder: Path
    cpu_build: bool

    @property
    def release(self) -> str | None:
        """Major and minor. A nightly or a build from source may have none, and is then taken on trust."""
        match = re.match(r"[0-2]\.\d+", self.version)
        return match[0] if match else None


def installed(module: str) -> Installed | None:
    """The copy that an import would find, without importing it.

    Metadata may list several: one for each folder on the path, and FBGEMM's two builds, which write the same files.
    """
    spec = find_spec(module)
    if not spec or not spec.origin:
        return None
    package = Path(spec.origin).parent
    stamp = package / _STAMPS[module]
    text = stamp.read_text() if stamp.is_file() else ""
    if match := re.search(r"""version_*"?\s*[=:]\s*['"]([^'"]+)""", text):
        return Installed(match[1], package.parent, bool(re.search(r'"variant":\s*"cpu"', text)))
    for name in (module, f"{module}_cpu"):
        for found in metadata.distributions(name=name, path=[str(package.parent)]):
            return Installed(found.version, package.parent, name != module)
    return Installed("of unknown version", package.parent, False)


def mismatch(gpu: bool) -> str | None:
    """Names the installed releases and the command that mends them, unless they are a matched set."""
    found = {module: copy for module in MODULES if (copy := installed(module))}
    torch = _nearest_torch()
    wanted = dict.fromkeys(MODULES, MATCHED[torch]) | {"torch": torch}
    if all(copy.release in (None, wanted[module]) for module, copy in found.items()):
        return None
    listed = ", ".join(f"{MODULES[module]} {copy.version}" for module, copy in found.items())
    commands = [] if found["torch"].release in (None, torch) else [pip_install(f"torch=={torch}.*")]
    commands.append(install_libraries(gpu))
    hiding = {str(copy.folder) for copy in found.values()} & set(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    first = f"take {' and '.join(sorted(hiding))} off PYTHONPATH and " if hiding else ""
    return (
        f"{listed} are not a matched set: torch {torch} goes with TorchRec and FBGEMM {MATCHED[torch]}. "
        f"To mend that, {first}run: {' && '.join(commands)}"
    )


def install_fbgemm(gpu: bool) -> str:
    """The command that installs the FBGEMM which matches torch, over whichever build is there."""
    return pip_install("--force-reinstall", "--no-deps", _fbgemm(gpu))


def install_libraries(gpu: bool) -> str:
    """The same for FBGEMM and TorchRec."""
    return pip_install("--force-reinstall", "--no-deps", _fbgemm(gpu), f"torchrec=={MATCHED[_nearest_torch()]}.*")


def install_cuda_builds(cuda_12: bool = False) -> str:
    """The command that installs torch and FBGEMM for CUDA. PyPI's builds are for CUDA 13, and for fewer GPUs."""
    source = ["--index-url", "https://download.pytorch.org/whl/cu126"] if cuda_12 else []
    return pip_install("--force-reinstall", f"torch=={_nearest_torch()}.*", _fbgemm(gpu=True), *source)


def pip_install(*words: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *words])


def _fbgemm(gpu: bool) -> str:
    return f"{'fbgemm-gpu' if gpu else 'fbgemm-gpu-cpu'}=={MATCHED[_nearest_torch()]}.*"


def _nearest_torch() -> str:
    """The installed release if it is supported, or else the supported one nearest to it."""

    def number(release: str) -> int:
        major, minor = release.split(".")
        return 100 * int(major) + int(minor)

    torch = installed("torch")
    release = (torch and torch.release) or max(MATCHED, key=number)
    return min(MATCHED, key=lambda known: abs(number(known) - number(release)))
