"""How much more memory a job may take."""

import psutil
import torch

from shardrec.sharding.cluster import host_memory


def spare_bytes(ranks_here: int) -> int:
    """Kubernetes and Slurm limit a job by its control group, which the host's own figure knows nothing of."""
    used = ranks_here * psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available, host_memory() - used))


def free_memory(device: torch.device) -> int:
    """For a job of one process."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else spare_bytes(1)
