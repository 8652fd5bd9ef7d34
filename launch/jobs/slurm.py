"""The batch script of a Slurm job. Each node is one component of a heterogeneous job, as TorchX expects."""

import re

from torchx.schedulers.slurm_scheduler import SlurmBatchRequest

from shardrec.launch.jobs.options import JobOptions
from shardrec.launch.statuses import MISTAKE, MISTAKE_FILE
from shardrec.models.errors import UserError

_SCRIPT = """\
#!/bin/bash
{directives}

export PYTHONUNBUFFERED=1 SLURM_UNBUFFEREDIO=1
# srun reports its highest status, which may be that of a node that it killed after another had found a mistake.
export {variable}="$PWD/slurm-$SLURM_JOB_ID.mistake"

srun {steps}
status=$?

if [ -e "${variable}" ]; then
    rm "${variable}"
    status={mistake}
fi
echo "job exited with code $status"
if [ $status -eq {mistake} ]; then
    echo "It is not requeued: its config or data is wrong."
elif [ $status -ne 0 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {retries} ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


class _Request(SlurmBatchRequest):
    """TorchX's own script requeues after any failure."""

    def materialize(self) -> str:
        groups = [replica.materialize() for replica in self.replicas.values()]
        directives = [f"#SBATCH {' '.join(map(_quoted, sbatch))}" for sbatch, _ in groups]
        return _SCRIPT.format(
            directives="\n#SBATCH hetjob\n".join(directives),
            steps=" : \\\n    ".join(" ".join(srun) for _, srun in groups),
            variable=MISTAKE_FILE,
            mistake=MISTAKE,
            retries=self.max_retries,
        )


def adapt(request: SlurmBatchRequest, options: JobOptions) -> SlurmBatchRequest:
    for replica in request.replicas.values():
        sbatch = replica.sbatch_opts
        sbatch |= {"nodes": "1", "ntasks": "1"}
        sbatch["signal"] = f"TERM@{options.grace}"  # This long before the job's time limit.
        sbatch |= {key: value for key, value in {"account": options.account, "qos": options.qos}.items() if value}
        if gpus := sbatch.pop("gpus-per-task", None):  # Versions of Slurm differ in what they want beside it.
            sbatch["gpus-per-node"] = gpus
        if cpus := sbatch.get("cpus-per-task"):  # Not every version's srun inherits it.
            replica.srun_opts["cpus-per-task"] = cpus
        if broken := [key for key, value in sbatch.items() if value and not value.isprintable()]:
            raise UserError(f"Slurm's {broken[0]} must be one line of text.")
    return _Request(request.cmd, request.replicas, request.job_dir, request.max_retries)


def _quoted(word: str) -> str:
    """By sbatch's rules for a directive, in which a backslash escapes any character."""
    return re.sub(r"""["'\\#]""", r"\\\g<0>", word).replace(" ", '" "')
